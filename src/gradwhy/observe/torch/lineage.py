"""Ties the dataflow to torch's tensors, and to the nodes of its autograd graph."""

import functools
import operator
from typing import Any

import numpy as np
from torch import Tensor

from gradwhy.evidence import Evidence, Site
from gradwhy.observe.registry import Registry, Weight
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import measure, nodes, ops, private
from gradwhy.observe.trace import vocabulary
from gradwhy.observe.trace.dataflow import Gap, Op
from gradwhy.observe.trace.lineage import PLAIN, Lineage
from gradwhy.observe.walk import reachable
from gradwhy.observe.weak import WeakIdMap


class TorchLineage(Lineage):
    def __init__(self, evidence: Evidence, registry: Registry) -> None:
        self._written: WeakIdMap[Op] = WeakIdMap()  # by storage, so that a write through a view reaches its base
        self._first_node = 0
        super().__init__(evidence, registry)

    def clear(self) -> None:
        super().clear()
        self._written.clear()
        self._by_node: dict[int, Op] = {}

    def next_backward(self, joined: int) -> None:
        super().next_backward(joined)
        self._first_node = private.next_sequence_number()
        if len(self._by_node) > 100_000:
            recent = self._evidence.time - 2
            self._by_node = {number: op for number, op in self._by_node.items() if op.time >= recent}

    def op_of_node(self, node: Any) -> Op | None:
        return self._by_node.get(nodes.number(node))

    def site_of_node(self, node: Any) -> Site | None:
        op = self.op_of_node(node)
        return op.site() if op else None

    def source(self, tensor: Tensor) -> Op | None:
        """The op that made a tensor, or None if no weight had a part in it."""
        node, weight = nodes.node_of(tensor), self._registry.weights.get(tensor)
        if weight is not None and node is None:
            return self.leaf(tensor, weight)
        if (weight := self._registry.stand_ins.get(tensor)) is not None:
            original = self._registry.weights.at(weight.key)
            return self.leaf(tensor if original is None else original, weight)
        if node is not None and (copied := nodes.past_copies(node, tensor.output_nr)) not in (node, None):
            return self._leaf_at(copied)
        known = self.values.get(tensor)
        if node is not None and (known is None or not known.graph):
            known = self.values[tensor] = self._adopt(tensor, node, known)
        elif known is None:
            comparable = any(op.numel == tensor.numel() for op in self._exits)  # else a data set might be read whole
            total = measure.total(tensor) if comparable else None
            known = self.values[tensor] = self.guess(total, tensor.numel(), arrays=True) or PLAIN
        if measure.is_trainable_leaf(tensor):
            return self.leaf(tensor, self.new_leaf(tensor))
        if self._written:
            write = self._written.get(measure.storage(tensor))
            if write is not None and write.serial > known.serial and not known.graph:
                merged = self.new("setitem", write.where, [write] if known is PLAIN else [known, write])
                merged.numel, merged.total, merged.is_gradient_of = tensor.numel(), write.total, known.is_gradient_of
                known = self.values[tensor] = merged
        return None if known is PLAIN else known

    def weight_at(self, node: nodes.Node) -> Weight | None:
        leaf = nodes.leaf_of(node)
        return None if leaf is None else self._registry.weight_for(leaf) or self.new_leaf(leaf)

    def _leaf_at(self, node: nodes.Node) -> Op | None:
        weight = self.weight_at(node)
        return None if weight is None else self.leaf(nodes.leaf_of(node), weight)

    def _adopt(self, tensor: Tensor, root: nodes.Node, inner: Op | None) -> Op:
        """A graph that no traced op made: a custom Function's, compiled code's, or one from before the trace."""
        below = reachable([root], lambda node: () if self.op_of_node(node) else nodes.model_children(node))
        parents = [known for node in below if (known := self._leaf_at(node) or self.op_of_node(node))]
        function = inner is not None and inner.in_function
        name = root.name().removesuffix("Backward")
        op = self.new(name, _function_call(inner.where) if inner and function else sites.here(), parents)
        if inner is not None and function and inner.reads & ~op.reads:
            # A reentrant checkpoint makes its graph later, in backward.
            op.parents += (inner,)
            op.joined |= _stopped_in_function(inner) & ~op.reads
            op.reads |= inner.reads
        op.blind |= not function
        op.time -= private.sequence_number(root) < self._first_node  # from before the last backward
        op.graph, op.layered, op.raw = True, True, 0
        op.numel, op.total = tensor.numel(), measure.total(tensor)
        self._by_node.setdefault(nodes.number(root), op)
        return op

    def outside_operands(self, name: str, args: tuple[Any, ...]) -> list[Op]:
        """Python numbers and arrays among an op's arguments that may have come out of a tensor."""
        found = None
        if self._exits and name in ops.CONSTRUCTORS:
            value = args[1] if name in ("new_tensor", "full") and len(args) > 1 else args[0] if args else None
            if isinstance(value, float | np.floating):
                found = self.guess(float(value), 1, arrays=False) if self.is_fresh(value) else None
            elif isinstance(value, np.ndarray) or (type(value) in (list, tuple) and not _holds_tensors(value)):
                found = self.guess(None, 2, arrays=isinstance(value, np.ndarray))
        elif self._exits and name in vocabulary.ARITHMETIC:
            value = args[-1] if args else None
            if isinstance(value, float | complex | np.floating) and self.is_fresh(value):
                found = self.guess(float(value.real + value.imag), 1, arrays=False)
        return [found] if found else []

    def rewrap(self, name: str, old: Tensor, new: Tensor) -> None:
        """`Variable(t)` and `nn.Parameter(t)` start a new graph, and are no ops."""
        source = self.source(old) if nodes.node_of(old) is not None or self.values.get(old) else None
        if source is not None:
            op = self.values[new] = self.new(name, sites.here(), [source])
            op.cut(Gap("cut", name))
            op.rewrap, op.numel, op.total, op.update_of = True, source.numel, source.total, source.update_of
        if new.requires_grad:
            self.new_leaf(new)

    def record(self, tensor: Tensor, op: Op | None, first_node: int, written: bool) -> None:
        self.values[tensor] = op or PLAIN
        if op is None:
            return
        if op.graph:
            for number in nodes.numbers_since(tensor, first_node):
                self._by_node.setdefault(number, op)
        self.note_made(op)
        if written and op.reads and not op.graph and (storage := measure.storage(tensor)) is not None:
            self._written[storage] = op


def _stopped_in_function(last: Op) -> int:
    """The weights that had a gradient to lose when a custom Function's `forward` read them."""
    inside = reachable([last], lambda op: (parent for parent in op.parents if parent.in_function))
    return functools.reduce(operator.or_, (op.blocked for op in inside))


def _function_call(inner: CallStack | None) -> CallStack | None:
    """The `apply` that led to an op inside a custom Function's `forward`."""
    stack = inner.stack if inner else []
    return CallStack(stack[1:]) if len(stack) > 1 and stack[0][0].co_name == "forward" else inner


def _holds_tensors(value: Any) -> bool:
    while type(value) in (list, tuple) and value:
        value = value[0]
    return isinstance(value, Tensor)
