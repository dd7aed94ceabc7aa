"""Builds the dataflow of the traced ops, and follows values that leave the graph or torch altogether."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwhy.evidence import Evidence, Site
from gradwhy.observe import sites
from gradwhy.observe.sites import Where
from gradwhy.observe.torch import ops, private, probes
from gradwhy.observe.torch.dataflow import Gap, Op, bits
from gradwhy.observe.torch.registry import Registry, Weight
from gradwhy.observe.weak import WeakIdMap

MAX_EXITS = 2000
MAX_LOSSES = 32
_PLAIN = Op("data", None, (), 0)  # seen being made, and nothing to do with any weight


def leaves_below(root: Any) -> list[Tensor]:
    return [node.variable for node in nodes_below([root]) if hasattr(node, "variable")]


def nodes_below(roots: list[Any], stop: Any = None) -> list[Any]:
    """Autograd nodes, in an order that is the same for graphs of the same shape."""
    found = dict.fromkeys(root for root in roots if root is not None)
    waiting = list(found)
    while waiting:
        node = waiting.pop()
        if stop is None or not stop(node):
            for child, _ in node.next_functions:
                if child is not None and child not in found:
                    found[child] = None
                    waiting.append(child)
    return list(found)


class Lineage:
    def __init__(self, evidence: Evidence, registry: Registry) -> None:
        self._evidence = evidence
        self._registry = registry
        self.values: WeakIdMap[Op] = WeakIdMap()
        self._written: WeakIdMap[Op] = WeakIdMap()  # by storage, so that a write through a view reaches its base
        self._first_node = 0
        self.clear()

    def clear(self) -> None:
        self.values.clear()
        self._written.clear()
        self._weights: list[Weight] = []
        self._bits: dict[Weight, int] = {}
        self._leaves: dict[Weight, Op] = {}
        self._exits: list[Op] = []
        self._by_sequence: dict[int, Op] = {}
        self._scalars: dict[tuple[int, int], float] = {}
        self.recent: list[Op] = []  # ops with a graph, since the last backward
        self.losses: list[Op] = []  # scalars that no backward has started from

    def next_backward(self, joined: int) -> None:
        time = self._evidence.time
        self._first_node = private.next_sequence_number()
        self.recent = []
        self.losses = [op for op in self.losses if op.joined & ~joined]
        self._exits = [op for op in self._exits if op.numel > 1 and op.time >= time - 1]
        if len(self._by_sequence) > 100_000:
            self._by_sequence = {number: op for number, op in self._by_sequence.items() if op.time >= time - 2}

    def bit(self, weight: Weight) -> int:
        if weight not in self._bits:
            self._bits[weight] = 1 << len(self._weights)
            self._weights.append(weight)
        return self._bits[weight]

    def weights_in(self, mask: int) -> Iterator[Weight]:
        return (self._weights[index] for index in bits(mask))

    def op_of_node(self, node: Any) -> Op | None:
        return self._by_sequence.get(private.sequence_number(node))

    def site_of_node(self, node: Any) -> Site | None:
        op = self.op_of_node(node)
        return op.site() if op else None

    def new(self, name: str, where: Where | None, parents: Any) -> Op:
        return Op(name, where, parents, self._evidence.time)

    def source(self, tensor: Tensor) -> Op | None:
        """The op that made a tensor, or None if no weight had a part in it."""
        weight = self._registry.weight_for(tensor)
        if weight is not None and probes.node_of(tensor) is None:
            return self._leaf(tensor, weight)
        known = self.values.get(tensor)
        if probes.node_of(tensor) is not None and (known is None or not known.graph):
            known = self.values[tensor] = self._adopt(tensor, known)
        elif known is None:
            known = self.values[tensor] = self._guess(probes.total(tensor), tensor.numel(), arrays=True) or _PLAIN
        if probes.is_trainable_leaf(tensor):
            return self._leaf(tensor, self.new_leaf(tensor))
        if self._written and probes.address(tensor):
            write = self._written.get(tensor.untyped_storage())
            if write is not None and write.serial > known.serial and not known.graph:
                merged = self.new("setitem", write.where, [write] if known is _PLAIN else [known, write])
                merged.numel, merged.total, merged.is_gradient_of = tensor.numel(), write.total, known.is_gradient_of
                known = self.values[tensor] = merged
        return None if known is _PLAIN else known

    def new_leaf(self, tensor: Tensor) -> Weight:
        past = self.values.get(tensor)
        if past is not None and past.update_of is not None and not past.update_of.held:
            self._registry.succeed(past.update_of, tensor)
            past.update_of.record.updated_at = past.update_of.record.copy_updated_at
            self.values.pop(tensor)
            self._leaves.pop(past.update_of, None)
            return past.update_of
        weight = self._registry.add(tensor)
        weight.rewrapped = past is not None and bool(past.reads) and not past.guessed
        return weight

    def _leaf(self, tensor: Tensor, weight: Weight) -> Op:
        op = self._leaves.get(weight)
        if op is None or bool(op.joined) != tensor.requires_grad:
            past = self.values.get(tensor)
            op = self._set_leaf(tensor, weight, weight.where, [past] if past and past.reads else [])
            op.rewrap = bool(op.parents)
        return op

    def _set_leaf(self, tensor: Tensor | None, weight: Weight, where: Where, parents: list[Op]) -> Op:
        previous = self._leaves.get(weight)
        op = self._leaves[weight] = self.new("parameter", where, parents)
        op.cut(Gap("cut", "copy"))
        bit = self.bit(weight)
        op.weight, op.reads, op.raw, op.gradient_of = weight, op.reads | bit, bit, 0
        op.layered = op.blind = False
        if tensor is not None:
            op.joined = bit if tensor.requires_grad else 0
            op.numel = 1 if torch.nn.parameter.is_lazy(tensor) else tensor.numel()
        elif previous is not None:
            op.joined, op.numel = previous.joined, previous.numel
        return op

    def overwrite(self, weight: Weight, sources: list[Op], where: Where) -> None:
        """A value computed from other weights is copied into this one, as a hypernetwork might try."""
        others = [op for op in sources if op.layered and op.reads & ~self.bit(weight)]
        if others and weight in self._leaves:
            self._set_leaf(None, weight, where, others)

    def _adopt(self, tensor: Tensor, inner: Op | None) -> Op:
        """A graph that no traced op made: a custom Function's, compiled code's, or one from before the trace."""
        parents = []
        for node in nodes_below([tensor.grad_fn], stop=self.op_of_node):
            if (known := self.op_of_node(node)) is not None:
                parents.append(known)
            elif hasattr(node, "variable"):
                leaf = node.variable
                parents.append(self._leaf(leaf, self._registry.weight_for(leaf) or self.new_leaf(leaf)))
        function = inner is not None and inner.in_function
        name = tensor.grad_fn.name().removesuffix("Backward") if tensor.grad_fn else ""
        op = self.new(name, _function_call(inner) if function else sites.here(), parents)
        if inner is not None and function and inner.reads & ~op.reads:
            # A reentrant checkpoint makes its graph later, in backward.
            op.parents += (inner,)
            op.joined |= inner.reads & ~op.reads
            op.reads |= inner.reads
        op.blind |= not function
        op.time -= private.sequence_number(tensor.grad_fn) < self._first_node  # from before the last backward
        op.graph, op.layered, op.raw = True, True, 0
        op.numel, op.total = tensor.numel(), probes.total(tensor)
        self._by_sequence.setdefault(private.sequence_number(tensor.grad_fn), op)
        return op

    def _guess(self, total: float | None, numel: int, *, arrays: bool) -> Op | None:
        """Where a value of unknown origin left torch: an exit with the same value, or failing that any of them."""
        exits = [op for op in self._exits if op.numel > 1] if arrays and numel > 1 else self._exits
        exits = exits or (self._exits if numel <= len(self._exits) else [])  # `torch.Tensor([a, b])`
        if not exits:
            return None
        telling = total is not None and math.isfinite(total) and total != round(total, 2)  # 0 and 1 match by chance
        same = [op for op in exits if telling and op.numel == numel and op.total == total]
        op = self.new("tensor", sites.here(), same[-1:] or exits)
        op.guessed, op.rewrap, op.numel, op.total, op.blind = not same, True, numel, total, False
        op.gradient_of = op.gradient_of if same else 0
        return op

    def outside_operands(self, name: str, args: tuple[Any, ...]) -> list[Op]:
        """Python numbers and arrays among an op's arguments that may have come out of a tensor."""
        found = None
        if self._exits and name in ops.CONSTRUCTORS:
            value = args[1] if name in ("new_tensor", "full") and len(args) > 1 else args[0] if args else None
            if isinstance(value, float | np.floating):
                found = self._guess(float(value), 1, arrays=False) if self._is_fresh(value) else None
            elif isinstance(value, np.ndarray) or (type(value) in (list, tuple) and not _holds_tensors(value)):
                found = self._guess(None, 2, arrays=isinstance(value, np.ndarray))
        elif self._exits and name in ops.ARITHMETIC:
            value = args[-1] if args else None
            if isinstance(value, float | complex | np.floating) and self._is_fresh(value):
                found = self._guess(float(value.real + value.imag), 1, arrays=False)
        return [found] if found else []

    def _is_fresh(self, value: Any) -> bool:
        """A literal or a setting is the same object every time; a computed number is not."""
        where = sites.here()
        if self._scalars.get(where.key) is value:
            return False
        self._scalars[where.key] = value
        return not (where.stack and any(value is constant for constant in where.stack[0][0].co_consts))

    def exit(self, name: str, tensor: Tensor, source: Op, gap: Gap | None) -> None:
        logged = source.numel == 1 and source.time < self._evidence.time
        if source.reads and not logged and len(self._exits) < MAX_EXITS:
            op = self.new(name, sites.here(), [source])
            op.cut(gap or Gap("cut", name))
            op.numel, op.total = tensor.numel(), probes.total(tensor)
            self._exits.append(op)

    def rewrap(self, name: str, old: Tensor, new: Tensor) -> None:
        """`Variable(t)` and `nn.Parameter(t)` start a new graph, and are no ops."""
        source = self.source(old) if probes.node_of(old) is not None or self.values.get(old) else None
        if source is not None:
            op = self.values[new] = self.new(name, sites.here(), [source])
            op.cut(Gap("cut", name))
            op.rewrap, op.numel, op.total, op.update_of = True, source.numel, source.total, source.update_of
        if new.requires_grad:
            self.new_leaf(new)

    def record(self, tensor: Tensor, op: Op | None, first_node: int, written: bool) -> None:
        self.values[tensor] = op or _PLAIN
        if op is None:
            return
        if op.graph:
            for number in range(first_node, private.next_sequence_number()):
                self._by_sequence.setdefault(number, op)
        if op.joined:
            self.recent.append(op)
            if op.numel == 1 and op.layered:
                self.losses.append(op)
                del self.losses[:-MAX_LOSSES]
        if written and op.reads and not op.graph and probes.address(tensor):
            self._written[tensor.untyped_storage()] = op


def _function_call(inner: Op | None) -> Where | None:
    """The `apply` that led to an op inside a custom Function's `forward`."""
    if inner is None or inner.where is None:
        return None
    stack = inner.where.stack
    return Where(stack[1:]) if len(stack) > 1 and stack[0][0].co_name == "forward" else inner.where


def _holds_tensors(value: Any) -> bool:
    while type(value) in (list, tuple) and value:
        value = value[0]
    return isinstance(value, Tensor)
