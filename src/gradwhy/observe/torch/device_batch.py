"""Measuring tensors on a device: reductions stay there, in batches, and their results come back in one buffer."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradwhy.observe.measure import Fingerprint
from gradwhy.observe.readings import Kind
from gradwhy.observe.torch import measure, private


class _Block(NamedTuple):
    """Parts of one dtype on one device, copied end to end."""

    data: Tensor
    owners: list[int]
    sizes: list[int]
    stream: Any  # on which it is being worked out


class Launched(NamedTuple):
    kind: Kind
    tensors: int
    layers: list[list[_Block]]  # a fingerprint has two parts


def launch(kind: Kind, tensors: list[Tensor]) -> Launched:
    found = (measure.plain(tensor.coalesce() if kind == "norm" and tensor.is_sparse else tensor) for tensor in tensors)
    plain = {index: values for index, values in enumerate(found) if values is not None}
    if kind in ("largest", "norm"):
        layers = [_norms(plain, math.inf if kind == "largest" else 2)]
    else:
        dense = {index: plain[index] for index in plain if kind != "subset" or tensors[index].layout is torch.strided}
        layers = [{index: part(values) for index, values in dense.items()} for part in _PARTS[kind]]
    return Launched(kind, len(tensors), [_blocks(parts) for parts in layers])


def _by_home(tensors: dict[int, Tensor]) -> list[dict[int, Tensor]]:
    groups: defaultdict[object, dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in tensors.items():
        groups[tensor.device, tensor.dtype][index] = tensor
    return list(groups.values())


def _norms(tensors: dict[int, Tensor], order: float) -> dict[int, Tensor]:
    pairs = (zip(group, private.norms(list(group.values()), order), strict=True) for group in _by_home(tensors))
    return dict(itertools.chain(*pairs))


def _stream(tensor: Tensor) -> Any:
    """None on a device that does everything in order, as MPS does."""
    current = getattr(getattr(torch, tensor.device.type, None), "current_stream", None)
    return current and current(tensor.device)


def _blocks(parts: dict[int, Tensor]) -> list[_Block]:
    blocks = []
    for group in _by_home(parts):
        data = torch.cat([part.reshape(-1) for part in group.values()])
        data = data.float() if data.dtype in (torch.float16, torch.bfloat16) else data
        blocks.append(_Block(data, list(group), [part.numel() for part in group.values()], _stream(data)))
    return blocks


def fetch(launched: list[Launched]) -> list[list[Any]]:
    by_device: defaultdict[torch.device, list[Tensor]] = defaultdict(list)
    for block in (block for item in launched for layer in item.layers for block in layer):
        by_device[block.data.device].append(block.data)
        if (stream := _stream(block.data)) != block.stream:
            stream.wait_stream(block.stream)
    arrived: dict[int, NDArray[Any]] = {}
    for members in by_device.values():
        buffer, start = torch.cat([data.view(torch.uint8) for data in members]).cpu().numpy(), 0
        for data in members:
            arrived[id(data)] = buffer[start : start + data.nbytes].view(str(data.dtype).removeprefix("torch."))
            start += data.nbytes
    return [_values(item, arrived) for item in launched]


def _values(item: Launched, arrived: dict[int, NDArray[Any]]) -> list[Any]:
    parts: list[list[NDArray[Any]]] = [[] for _ in range(item.tensors)]
    for block in (block for layer in item.layers for block in layer):
        pieces = np.split(arrived[id(block.data)], np.cumsum(block.sizes)[:-1])
        for owner, values in zip(block.owners, pieces, strict=True):
            parts[owner].append(values.copy())
    return [_value(item.kind, found) for found in parts]


def _value(kind: Kind, parts: list[NDArray[Any]]) -> Any:
    if not parts:
        return math.nan if kind == "norm" else None
    if kind == "fingerprint":
        return Fingerprint(parts[0], int(parts[1][0]))
    if kind == "norm":
        return float(parts[0][0]) if np.isfinite(parts[0][0]) else math.inf
    return float(parts[0][0]) if kind == "largest" else parts[0]


_PARTS: dict[Kind, list[Callable[[Tensor], Tensor]]] = {
    "fingerprint": [measure.spread, measure.checksum],
    "subset": [measure.spread],
    "elements": [lambda values: values],
    "buckets": [measure.bucket_sums],
}
