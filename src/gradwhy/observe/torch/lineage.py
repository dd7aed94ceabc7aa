"""Ties the dataflow to torch's tensors, and to the nodes of its autograd graph."""

from typing import Any

import numpy as np
from torch import Tensor

from gradwhy.evidence import Evidence, Site
from gradwhy.observe import sites
from gradwhy.observe.common import vocabulary
from gradwhy.observe.common.dataflow import Gap, Op
from gradwhy.observe.common.lineage import PLAIN, Lineage
from gradwhy.observe.common.registry import Registry
from gradwhy.observe.sites import Where
from gradwhy.observe.torch import ops, private, probes
from gradwhy.observe.weak import WeakIdMap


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


class TorchLineage(Lineage):
    def __init__(self, evidence: Evidence, registry: Registry) -> None:
        self._written: WeakIdMap[Op] = WeakIdMap()  # by storage, so that a write through a view reaches its base
        self._first_node = 0
        super().__init__(evidence, registry)

    def clear(self) -> None:
        super().clear()
        self._written.clear()
        self._by_sequence: dict[int, Op] = {}

    def next_backward(self, joined: int) -> None:
        super().next_backward(joined)
        self._first_node = private.next_sequence_number()
        if len(self._by_sequence) > 100_000:
            recent = self._evidence.time - 2
            self._by_sequence = {number: op for number, op in self._by_sequence.items() if op.time >= recent}

    def op_of_node(self, node: Any) -> Op | None:
        return self._by_sequence.get(private.sequence_number(node))

    def site_of_node(self, node: Any) -> Site | None:
        op = self.op_of_node(node)
        return op.site() if op else None

    def source(self, tensor: Tensor) -> Op | None:
        """The op that made a tensor, or None if no weight had a part in it."""
        weight = self._registry.weight_for(tensor)
        if weight is not None and probes.node_of(tensor) is None:
            return self.leaf(tensor, weight)
        known = self.values.get(tensor)
        if probes.node_of(tensor) is not None and (known is None or not known.graph):
            known = self.values[tensor] = self._adopt(tensor, known)
        elif known is None:
            known = self.values[tensor] = self.guess(probes.total(tensor), tensor.numel(), arrays=True) or PLAIN
        if probes.is_trainable_leaf(tensor):
            return self.leaf(tensor, self.new_leaf(tensor))
        if self._written and probes.address(tensor):
            write = self._written.get(tensor.untyped_storage())
            if write is not None and write.serial > known.serial and not known.graph:
                merged = self.new("setitem", write.where, [write] if known is PLAIN else [known, write])
                merged.numel, merged.total, merged.is_gradient_of = tensor.numel(), write.total, known.is_gradient_of
                known = self.values[tensor] = merged
        return None if known is PLAIN else known

    def _adopt(self, tensor: Tensor, inner: Op | None) -> Op:
        """A graph that no traced op made: a custom Function's, compiled code's, or one from before the trace."""
        parents = []
        for node in nodes_below([tensor.grad_fn], stop=self.op_of_node):
            if (known := self.op_of_node(node)) is not None:
                parents.append(known)
            elif hasattr(node, "variable"):
                leaf = node.variable
                parents.append(self.leaf(leaf, self._registry.weight_for(leaf) or self.new_leaf(leaf)))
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
        source = self.source(old) if probes.node_of(old) is not None or self.values.get(old) else None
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
            for number in range(first_node, private.next_sequence_number()):
                self._by_sequence.setdefault(number, op)
        self.note_made(op)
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
