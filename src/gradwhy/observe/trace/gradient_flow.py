"""Read one backward node by node: where a gradient turns to zero, fades, cancels or stops being finite."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict

from gradwhy.evidence import Blocker, Evidence, Site
from gradwhy.observe.measure import SUM_BOUNDS, bounds_above
from gradwhy.observe.registry import Weight
from gradwhy.observe.trace import objective, vocabulary
from gradwhy.observe.trace.dataflow import Op
from gradwhy.observe.trace.lineage import Lineage

# These only decide where a further measurement is worth taking.
ROUNDING = 1e-3  # of the largest part; a sum's rounding error is far below it
FAINT = 1e-4  # of the largest gradient in the same backward
TINY = 1e-10

Edge = tuple[int, int]  # a node, and which of its inputs


def _mean(op: Op | None) -> float | None:
    if op is not None and op.weight is not None:
        return None if op.weight.mark is None else float(op.weight.mark.values.mean())
    return None if op is None or op.total is None else op.total / max(op.numel, 1)


class GradientFlow(ABC):
    def __init__(self, lineage: Lineage, ops: list[Op | None]) -> None:
        self._lineage = lineage
        self.ops = ops
        self._incoming: defaultdict[int, list[Edge]] = defaultdict(list)
        self._leaves: dict[int, Weight] = {}
        self._arrives: dict[int, float] = {}  # in the order in which the nodes ran
        self._sends: dict[Edge, float] = {}

    @abstractmethod
    def _sums(self, edge: Edge) -> bool:
        """Whether it only adds up gradients, so that a zero there is one whose parts cancelled."""

    def op_name(self, node: int) -> str:
        op = self.ops[node]
        return op.name if op else ""

    def _is_opaque(self, edge: Edge) -> bool:
        return False

    def first_non_finite(self) -> int | None:
        sends = (node for (node, _), size in self._sends.items() if not math.isfinite(size))
        return next((node for node in sends if math.isfinite(self._arrives[node])), None)

    def explain(self, evidence: Evidence, wanted: set[Weight] | None) -> None:
        """`wanted` limits it to the inputs that the caller asked for: the other edges were never computed."""
        sizes = {
            node: max(self._sends.get(edge, 0.0) for edge in self._incoming[node])
            for node, weight in self._leaves.items()
            if self._incoming[node] and (wanted is None or weight in wanted)
        }
        killers = self._killers() if 0.0 in sizes.values() else {}
        for node, size in sizes.items():
            weight = self._leaves[node]
            killer = self._killer_of(node, killers) if size == 0 else None
            if not math.isfinite(size) or (size == 0 and killer is None):
                continue
            if killer is not None and self._is_opaque(killer):
                continue  # all that can be seen is that it happens somewhere in there
            weight.cancels_time = evidence.time
            if killer is not None and not self._sums(killer):
                weight.block(self._zero_blocker(killer, weight), evidence.time)
                weight.record.net_gradient.note((), evidence.time, evidence.steps)
                continue
            if weight.gradient == 0 and size and weight.hooked_where is not None:
                weight.block(Blocker("zero", "register_hook", weight.hooked_where.site(), arrives=size), evidence.time)
                continue
            edges = self._incoming[node]
            parts = [self._arrives[edge[0]] if self._sums(edge) else self._sends.get(edge, 0.0) for edge in edges]
            summed = weight.gradient is not None and weight.pending <= 1 and len(parts) > 1
            total = min(size, weight.gradient or 0.0) if summed else size
            record, largest = weight.record, max(parts)
            record.net_gradient.note(bounds_above(SUM_BOUNDS, total, largest), evidence.time, evidence.steps)
            if total > ROUNDING * largest and (record.relative_gradient < FAINT or record.gradient < TINY):
                weight.block(self._shrinker(node), evidence.time)

    def _killers(self) -> dict[int, Edge | None]:
        """For each node at which nothing arrives, the edge above it on which the gradient became zero."""
        killers: dict[int, Edge | None] = {}
        for node, size in self._arrives.items():
            if size == 0:
                killers[node] = self._killer_of(node, killers)
        return killers

    def _killer_of(self, node: int, killers: dict[int, Edge | None]) -> Edge | None:
        edges = self._incoming[node]
        if any(self._sends.get(edge) for edge in edges):
            return node, -1  # gradients did come, and added up to zero
        found = [edge if self._arrives.get(edge[0]) else killers.get(edge[0]) for edge in edges]
        # The last op to run before the loss is the first to mend; but an op that never passes one is always a cause.
        return max((edge for edge in found if edge), key=lambda edge: self._is_flat(edge[0]), default=None)

    def _is_flat(self, node: int) -> bool:
        op = self.ops[node]
        return op is not None and op.name in vocabulary.FLAT

    def _zero_blocker(self, edge: Edge, weight: Weight) -> Blocker:
        node = edge[0]
        op = self.ops[node]
        blocker = Blocker("zero", self.op_name(node), self.site(node), flat=self._is_flat(node))
        blocker.arrives, blocker.node = self._arrives[node], op.node if op else ""
        if op is not None:
            given = next((parent for parent in op.parents if parent.joined), None)
            blocker.detail, blocker.operand = op.detail, _mean(given)
            if op.name in vocabulary.RECURRENT and weight.record.path.endswith("_reverse"):
                return self._selection_above(node, op) or blocker
        if op is not None and (op.name in vocabulary.LAYERS or op.name in vocabulary.PRODUCTS):
            origin = self._zero_origin(op, self._lineage.bit(weight))
            if origin is not None and origin.weight is not None:
                blocker.zero_operand = origin.weight.record.id
            elif origin is not None:  # such as a dead ReLU, whose output leaves the next layer nothing to weigh
                blocker.op, blocker.site, blocker.arrives, blocker.node = origin.name, origin.site(), 0.0, origin.node
        return blocker

    def _selection_above(self, node: int, layer: Op) -> Blocker | None:
        """The backward half of a recurrent layer has no history at the last step, which may be all that is read."""
        while edges := self._incoming[node]:
            node = max(edges, key=lambda edge: self._sends.get(edge, 0.0))[0]
            if (op := self.ops[node]) is not None and op is not layer and op.name not in objective.RESHAPES:
                picks = op.name in ("getitem", "select") and op.numel < layer.numel
                return Blocker("zero", op.name, op.site(), detail="last step") if picks else None
        return None

    def _zero_origin(self, op: Op, bit: int) -> Op | None:
        """Follow an all-zero operand back to where it came from."""
        origin = None
        parents = sorted(op.parents, key=lambda parent: bool(parent.joined & bit))
        while zeros := [parent for parent in parents if self._is_zero(parent, op)]:
            op = origin = zeros[0]
            parents = [] if op.weight else list(op.parents)
        return origin

    def _is_zero(self, op: Op, user: Op) -> bool:
        if op.weight is None:
            return op.total == 0
        is_bias = user.name in vocabulary.LAYERS and op is user.parents[-1] and len(op.weight.record.shape) < 2
        mark = op.weight.mark
        return not (is_bias and len(user.parents) > 1) and mark is not None and not mark.values.any()

    def _shrinker(self, node: int) -> Blocker:
        """Along the strongest path from the loss, the line that loses the most orders of magnitude in all."""
        losses: defaultdict[tuple[Site | None, str], float] = defaultdict(float)
        bottom = top = 0.0
        while self._incoming[node]:
            edge = max(self._incoming[node], key=lambda edge: self._sends.get(edge, 0.0))
            node, sent = edge[0], self._sends.get(edge, 0.0)
            bottom, top = bottom or sent, self._arrives.get(node, 0.0)
            if sent and top and self.ops[node] is not None and self.op_name(node) != "mean":
                losses[self.site(node), self.op_name(node)] += math.log(top / sent)
        site, name = max(losses, key=losses.__getitem__, default=(None, ""))
        return Blocker("shrunk", name, site, arrives=top, leaves=bottom)

    def site(self, node: int) -> Site | None:
        op = self.ops[node]
        return op.site() if op else None
