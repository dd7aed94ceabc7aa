"""Measure tensors without changing them, their graph or any random state. None means that it cannot be measured."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradwhy.observe.torch import private

SAMPLE_SIZE = 1024
BUCKETS = 1021  # a prime, so that rows of any width fall into different ones

_detach = Tensor.detach
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MEASURABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


_work = 0


def take_work() -> int:
    """Elements measured since the last call, with a fixed charge for each tensor. It is what a trace is billed."""
    global _work
    work, _work = _work, 0
    return work


def plain(tensor: Tensor) -> Tensor | None:
    """The real numbers that this process holds of a tensor, outside the graph."""
    global _work
    if type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        tensor = private.local_shard(tensor)
        if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
            return None
    if tensor.is_meta or tensor.is_nested or tensor.is_mkldnn:
        return None
    tensor = _detach(tensor)
    if tensor.layout is not torch.strided:
        tensor = private.sparse_values(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    _work += 1000 + tensor.numel()
    # A sharded model frees the memory under a tensor and keeps its shape.
    return tensor if tensor.dtype in _MEASURABLE and tensor.numel() and tensor.data_ptr() else None


def largest(tensor: Tensor) -> float | None:
    """The largest magnitude. A norm would underflow on tiny gradients and overflow in half precision."""
    values = plain(tensor)
    if values is None:
        return None
    low, high = torch.aminmax(values)
    return max(-low.item(), high.item()) + 0.0


def total(tensor: Tensor) -> float | None:
    """The sum, which is not finite if any element is not."""
    values = plain(tensor)
    if values is None:
        return None
    result = values.item() if values.numel() == 1 else values.sum().item()
    if math.isfinite(result):
        return result
    size = largest(values)  # finite elements can overflow their sum
    return size if size is not None and math.isfinite(size) else result


def _flat(values: Tensor) -> Tensor:
    if not values.is_contiguous():  # such as channels-last, which would otherwise be copied whole
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return values.reshape(-1)


def _sample(flat: Tensor) -> NDArray[Any]:
    count = flat.numel()
    stride = -(-count // SAMPLE_SIZE)
    while math.gcd(stride, count) != 1:  # or it would meet the same few columns
        stride += 1
    dtype = torch.float64 if flat.dtype is torch.float64 else torch.float32
    return (flat[::stride] if stride > 1 else flat).to("cpu", dtype, copy=True).numpy()


def sample(tensor: Tensor) -> NDArray[Any] | None:
    values = plain(tensor)
    return None if values is None or tensor.layout is not torch.strided else _sample(_flat(values))


class Fingerprint:
    """Evenly spread elements say how far a tensor moved; a checksum of all its bits says whether it did."""

    __slots__ = ("checksum", "values")

    def __init__(self, flat: Tensor) -> None:
        self.values = _sample(flat)
        self.checksum = 0
        if flat.numel() > SAMPLE_SIZE:
            integers = _INTEGERS[flat.element_size()]
            self.checksum = int(flat.contiguous().view(integers).sum(dtype=integers))

    def same(self, other: "Fingerprint") -> bool:
        return self.checksum == other.checksum and self.values.tobytes() == other.values.tobytes()

    def move_from(self, old: "Fingerprint") -> float:
        """The largest change among the sampled elements, relative to the largest of them."""
        if self.values.shape != old.values.shape:
            return 1.0
        with np.errstate(all="ignore"):
            change = np.abs(self.values - old.values)
            move = float(np.fmax.reduce(change) / np.abs(self.values[np.isfinite(self.values)]).max(initial=1e-30))
        return move if math.isfinite(move) else 1.0


def fingerprint(tensor: Tensor) -> Fingerprint | None:
    values = plain(tensor)
    return None if values is None else Fingerprint(_flat(values))


def address(tensor: Tensor) -> int:
    """Of its storage, or 0."""
    values = plain(tensor)
    return 0 if values is None else values.untyped_storage().data_ptr()


def norm(tensor: Tensor) -> float:
    """The Euclidean norm: infinity if any element is not finite, and NaN if it cannot be measured."""
    values = plain(tensor.coalesce() if tensor.is_sparse else tensor)
    if values is None:
        return math.nan
    result = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32)).item()
    if not 1e-15 < result < 1e15 and (size := largest(values)):  # squares underflow and overflow
        result = size * torch.linalg.vector_norm(values.cpu().double() / size).item()
    return result if math.isfinite(result) else math.inf


def elements(tensor: Tensor) -> NDArray[Any] | None:
    values = plain(tensor)
    if values is None:
        return None
    return values.to("cpu", torch.promote_types(values.dtype, torch.float32), copy=True).reshape(-1).numpy()


def buckets(tensor: Tensor) -> NDArray[Any] | None:
    """Sums of every 1,021st element. A change in a few scattered elements moves these by about as much."""
    values = plain(tensor)
    if values is None:
        return None
    flat = _flat(values)
    rows = flat[: flat.numel() - flat.numel() % BUCKETS].view(-1, BUCKETS)
    sums = sum(part.cpu().sum(0, dtype=torch.float64) for part in rows.split(512))
    return np.concatenate([np.asarray(sums), flat[rows.numel() :].cpu().double().numpy()])


def bits(tensor: Tensor) -> NDArray[Any] | None:
    """An exact copy on the CPU, in memory of numpy's own."""
    if tensor.layout is not torch.strided or (plain(tensor) is None and tensor.numel()):
        return None
    values = _detach(tensor)
    values = values.view(torch.int16) if values.dtype is torch.bfloat16 else values
    copy = np.empty(values.shape, str(values.dtype).removeprefix("torch."))
    torch.from_numpy(copy).copy_(values)
    return copy


def node_of(tensor: Tensor) -> Any:
    """Its `grad_fn`. Asking raises for a view that was taken under `no_grad` and whose base has since been written."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def is_trainable_leaf(tensor: Tensor) -> bool:
    return tensor.requires_grad and node_of(tensor) is None and not private.is_view(tensor)
