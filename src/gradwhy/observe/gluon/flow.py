"""The gradient at each op of one backward: measured by a probe or the op hook, and else inferred from the values."""

from collections import Counter

from gradwhy.observe.gluon import arrays, measure, ops
from gradwhy.observe.gluon.tracer import Detail, Tracer
from gradwhy.observe.trace import vocabulary
from gradwhy.observe.trace.dataflow import Op
from gradwhy.observe.trace.gradient_flow import Edge, GradientFlow
from gradwhy.observe.trace.lineage import Lineage
from gradwhy.observe.walk import reachable

_PASSING = vocabulary.LINEAR | vocabulary.SUMS | vocabulary.LAYERS


def recorded_below(roots: list[Op], details: dict[Op, Detail]) -> list[Op]:
    """The ops that a backward from these goes through, in its order."""
    found = reachable(roots, lambda op: (parent for _, parent in edges_of(op, details)))
    return sorted(found, key=lambda op: -op.serial)


def edges_of(op: Op, details: dict[Op, Detail]) -> list[tuple[int, Op]]:
    if op not in details or (op.gap is not None and op.gap.kind != "zero"):
        return []
    inputs = enumerate(details[op].inputs)
    return [(slot, parent) for slot, parent in inputs if parent and (parent.graph or parent.joined)]


class GluonFlow(GradientFlow):
    def __init__(self, roots: list[Op], lineage: Lineage, tracer: Tracer) -> None:
        self._order = order = recorded_below(roots, tracer.details)
        super().__init__(lineage, list(order))
        self._details, self._heard = tracer.details, tracer.heard_backward
        self._inferred: set[int] = set()
        self._guessed_edges: set[Edge] = set()
        self._readers = Counter(parent for op in order for _, parent in edges_of(op, self._details))
        index = {op: number for number, op in enumerate(order)}
        probed = {op: size for op in order if (size := self._probe_reading(op)) is not None}
        for node, op in enumerate(order):
            if op.weight is not None:
                if op.weight.gradient is not None:
                    self._leaves[node] = op.weight
                continue
            sent = [self._sends[edge] for edge in self._incoming[node]] or [1.0]
            self._arrives[node] = probed.get(op, next((size for size in sent if size != size), max(sent)))
            if op not in probed and self._guessed_edges.intersection(self._incoming[node]):
                self._inferred.add(node)
                self._arrives[node] = self._arrives[node] and (self._own_gradient(op) or self._arrives[node])
            for slot, parent in edges_of(op, self._details):
                self._incoming[index[parent]].append((node, slot))
                self._sends[node, slot] = self._sent((node, slot), parent, probed)

    def _probe_reading(self, op: Op) -> float | None:
        zero = self._details[op].zero if op in self._details else None
        return measure.largest(zero.grad) if zero is not None and arrays.is_fresh(zero) else None

    def _own_gradient(self, op: Op) -> float:
        """A layer's weight tells how much arrives at it, better than what was passed down without a measurement."""
        adds_bias = op.name in vocabulary.SUMS and any(parent.weight for parent in op.parents)
        return self._gradient_below(op) if adds_bias or op.name in vocabulary.LAYERS else 0.0

    def _scale_gradient(self, op: Op) -> float | None:
        """That of the weight by which it multiplies its input."""
        if op.name not in vocabulary.LAYERS:
            return None
        edges = edges_of(op, self._details)
        weights = (parent.weight for slot, parent in edges if parent.weight and slot != ops.BIAS_SLOT)
        return next((weight.gradient or 0.0 for weight in weights), None)

    def _gradient_below(self, op: Op) -> float:
        """That of the nearest layer whose result goes nowhere else, so that all it got has come through this op."""
        while (size := self._scale_gradient(op)) is None:
            results = [parent for _, parent in edges_of(op, self._details) if parent.weight is None]
            if len(results) != 1 or self._readers[results[0]] > 1:
                return 0.0
            op = results[0]
        return size

    def _sent(self, edge: Edge, parent: Op, probed: dict[Op, float]) -> float:
        node, slot = edge
        op = self._order[node]
        if not self._arrives[node] or op.name in vocabulary.FLAT:
            return 0.0
        if (heard := self._heard.get((self._details[op].node, slot))) is not None:
            return heard
        if parent.weight is not None:
            return parent.weight.gradient or 0.0
        if parent in probed:
            return probed[parent]
        if self._is_dead(op, parent):
            return 0.0
        if op.name not in vocabulary.SUMS or node in self._inferred:
            self._guessed_edges.add(edge)
        return self._arrives[node]

    def _is_dead(self, op: Op, parent: Op) -> bool:
        if op.name in vocabulary.LAYERS or op.name == "mul":
            if any(other is not parent and self._is_zero(other, op) for other in op.parents):
                return True
        was_constant = parent in self._details and self._details[parent].constant
        return op.name not in _PASSING and self._details[op].constant and not was_constant

    def _sums(self, edge: Edge) -> bool:
        name = self.op_name(edge[0])
        return name in vocabulary.SUMS or (name in vocabulary.LAYERS and edge[1] == ops.BIAS_SLOT) or edge[1] < 0

    def _is_opaque(self, edge: Edge) -> bool:
        """The gradient may have ended at any of the unmeasured ops above."""
        op = self._order[edge[0]]
        if edge[0] not in self._inferred or op.name in vocabulary.FLAT or self._own_gradient(op):
            return False
        return not any(self._is_dead(op, parent) for slot, parent in edges_of(op, self._details) if slot == edge[1])
