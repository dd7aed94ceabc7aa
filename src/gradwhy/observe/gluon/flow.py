"""The gradient at each op of one backward: measured by a probe or the op hook, and else inferred from the values."""

from gradwhy.observe.common import vocabulary
from gradwhy.observe.common.dataflow import Op
from gradwhy.observe.common.gradient_flow import Edge, GradientFlow
from gradwhy.observe.common.lineage import Lineage
from gradwhy.observe.gluon import arrays, ops, probes
from gradwhy.observe.gluon.tracer import Detail, Tracer

_PASSING = vocabulary.LINEAR | vocabulary.SUMS | vocabulary.LAYERS


def recorded_below(roots: list[Op], details: dict[Op, Detail]) -> list[Op]:
    """The ops that a backward from these goes through, in its order."""
    found, waiting = set(roots), list(roots)
    while waiting:
        for _, parent in edges_of(waiting.pop(), details):
            if parent not in found:
                found.add(parent)
                waiting.append(parent)
    return sorted(found, key=lambda op: -op.serial)


def edges_of(op: Op, details: dict[Op, Detail]) -> list[tuple[int, Op]]:
    if op not in details or (op.gap is not None and op.gap.kind != "zero"):
        return []
    return [
        (slot, parent) for slot, parent in enumerate(details[op].inputs) if parent and (parent.graph or parent.joined)
    ]


class GluonFlow(GradientFlow):
    def __init__(self, roots: list[Op], lineage: Lineage, tracer: Tracer) -> None:
        self._order = order = recorded_below(roots, tracer.details)
        super().__init__(lineage, list(order))
        self._details, self._heard = tracer.details, tracer.heard.backward
        self._inferred: set[int] = set()
        self._guessed_edges: set[Edge] = set()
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
        if zero is None or not arrays.is_fresh(zero):
            return None
        return probes.largest(zero.grad)

    def _own_gradient(self, op: Op) -> float:
        """A layer's weight tells how much arrives at it, better than what was passed down without a measurement."""
        weights = (parent.weight for parent in op.parents if parent.weight and len(parent.weight.record.shape) > 1)
        return next((weight.gradient or 0.0 for weight in weights), 0.0) if op.name in vocabulary.LAYERS else 0.0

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
        return op.name not in _PASSING and self._details[op].constant and not self._is_constant(parent)

    def _is_constant(self, op: Op) -> bool:
        return op in self._details and self._details[op].constant

    def _sums(self, edge: Edge) -> bool:
        name = self.op_name(edge[0])
        return name in vocabulary.SUMS or (name in vocabulary.LAYERS and edge[1] == ops.BIAS_SLOT) or edge[1] < 0

    def _is_opaque(self, edge: Edge) -> bool:
        """The gradient may have ended at any of the unmeasured ops above."""
        op = self._order[edge[0]]
        if edge[0] not in self._inferred or op.name in vocabulary.FLAT or self._own_gradient(op):
            return False
        return not any(self._is_dead(op, parent) for _, parent in edges_of(op, self._details) if _ == edge[1])

    def op_name(self, node: int) -> str:
        return self._order[node].name
