"""Run a backward by calling its nodes ourselves. That fires no hook, frees nothing and writes to no `.grad`."""

import contextlib
import heapq
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradwhy.observe.torch import measure, private
from gradwhy.observe.torch.nodes import is_custom, nodes_below

Edge = tuple[Any, int]  # a node, and which of its forward op's outputs
Seed = tuple[Edge, Tensor]


def replay(seeds: list[Seed], opaque: set[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each leaf with its gradient, as soon as that is complete, so that few are in memory at once."""
    nodes = nodes_below([node for (node, _), _ in seeds], stop=opaque)
    waiting = Counter(child for node in nodes if node not in opaque for child, _ in node.next_functions)
    inputs: dict[Any, dict[int, Tensor]] = {}
    for edge, gradient in seeds:
        _add(inputs, edge, gradient)
    ready = [(-private.sequence_number(node), id(node), node) for node in nodes if not waiting[node]]
    heapq.heapify(ready)
    with private.one_recomputation():
        while ready:
            node = heapq.heappop(ready)[2]
            arrived = inputs.pop(node, None)
            if hasattr(node, "variable"):
                if arrived:
                    yield node.variable, arrived[0]
            elif node not in opaque:
                for edge, sent in zip(node.next_functions, run(node, arrived or {}), strict=True):
                    if sent is not None:
                        _add(inputs, edge, sent)
                    waiting[edge[0]] -= 1
                    if edge[0] is not None and not waiting[edge[0]]:
                        heapq.heappush(ready, (-private.sequence_number(edge[0]), id(edge[0]), edge[0]))


def _add(inputs: dict[Any, dict[int, Tensor]], edge: Edge, gradient: Tensor) -> None:
    slots = inputs.setdefault(edge[0], {})
    known = slots.get(edge[1])
    slots[edge[1]] = gradient if known is None else gradient + known if known.is_sparse else known + gradient


def run(node: Any, arrived: dict[int, Tensor]) -> list[Tensor | None]:
    """What a node sends along each of its edges, in the shape and dtype that the engine would give it."""
    edges = node.next_functions
    if not arrived:
        return [None] * len(edges)
    wanted = private.input_layouts(node)
    if is_custom(node):
        device = next(iter(arrived.values())).device
        given = [arrived.get(slot) for slot in range(len(wanted))]
        filled = [
            torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient.clone()
            for gradient, (shape, dtype) in zip(given, wanted, strict=True)
        ]
        with _state_kept(node):
            results = _as_tuple(node.apply(*filled))
            needed = [result for result, need in zip(results, node.needs_input_grad, strict=False) if need]
            values = iter([None if result is None else result.clone() for result in needed])
        sent = [None if child is None else next(values) for child, _ in edges]
    else:
        sent = list(_as_tuple(node(*(arrived.get(slot) for slot in range(len(wanted))))))
    return [_fit(gradient, edge) for gradient, edge in zip(sent, edges, strict=True)]


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _fit(gradient: Tensor | None, edge: Edge) -> Tensor | None:
    if gradient is None or edge[0] is None:
        return None
    shape, dtype = private.input_layouts(edge[0])[edge[1]]
    if tuple(gradient.shape) != shape:
        gradient = gradient.sum_to_size(shape)
    return (gradient.real if gradient.is_complex() and not dtype.is_complex else gradient).to(dtype)


@contextlib.contextmanager
def _state_kept(node: Any) -> Iterator[None]:
    """A hand-written backward expects to run once: it may delete from its context, or reuse what it saved."""
    attributes = dict(vars(node))
    held = [value for value in (*node.saved_tensors, *attributes.values()) if isinstance(value, Tensor)]
    try:
        with values_kept(held):
            yield
    finally:
        vars(node).clear()
        vars(node).update(attributes)


@contextlib.contextmanager
def values_kept(tensors: list[Tensor]) -> Iterator[None]:
    kept = [(tensor, Tensor.detach(tensor).clone(), private.version(tensor)) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, value, version in kept:
            if measure.plain(tensor) is None or not torch.equal(tensor, value):
                Tensor.detach(tensor).copy_(value)
            private.set_version(tensor, version)
