"""What a traced op shows about the weights: which are really data, which it updates by hand, and which it resets."""

from gradwhy.observe.registry import Weight
from gradwhy.observe.source import sites
from gradwhy.observe.trace import vocabulary
from gradwhy.observe.trace.dataflow import Gap, Op
from gradwhy.observe.trace.lineage import Lineage
from gradwhy.observe.tracker import Tracker
from gradwhy.observe.walk import reachable

Total = float | None  # None if it cannot be measured


class Effects:
    def __init__(self, lineage: Lineage, tracker: Tracker) -> None:
        self._lineage = lineage
        self._tracker = tracker

    def note_roles(self, op: Op, sources: list[Op | None]) -> None:
        """Tell data that asks for a gradient, such as a PINN's coordinates, from a weight."""
        for source in sources:
            if source is not None and source.weight is not None:
                source.weight.record.read, source.weight.frozen_when_read = True, source.weight.frozen_where
        name, data = op.name, []
        if name in vocabulary.LAYERS:
            op.layered, op.raw = True, 0
            for weight in (source.weight for source in sources if source and source.weight):
                weight.record.read_by = name
            data = sources[:1] if name != "addmm" and len(sources) > 1 and sources[1] else []
        elif name.endswith("_loss") and sources[0] and sources[0].layered:
            data = sources[1:2]
        for source in data:
            if source is not None and source.raw and not source.layered:
                for weight in self._lineage.weights_in(source.raw):
                    weight.record.input_like = not weight.record.declared

    def gradient_read(self, leaf: Op, weight: Weight, graph: bool, numel: int, largest: float | None) -> Op:
        op = self._gradient("grad", [leaf], graph, numel, largest)
        op.gradient_of, op.is_gradient_of, op.raw = self._lineage.bit(weight), weight, 0
        return op

    def gradient_returned(self, roots: list[Op], weight: Weight | None, graph: bool, numel: int, total: Total) -> Op:
        """`autograd.grad` is an op too: without `create_graph` its results are constants."""
        op = self._gradient("autograd.grad", roots, graph, numel, total)
        if weight is not None and not weight.record.input_like:
            op.gradient_of = self._lineage.bit(weight)
        return op

    def _gradient(self, name: str, parents: list[Op], graph: bool, numel: int, total: Total) -> Op:
        op = self._lineage.new(name, sites.here(), parents)
        op.graph, op.numel, op.total = graph, numel, total
        if not graph:
            op.cut(Gap("cut", name))
        return op

    def note_update(self, op: Op, past: Op | None, mixes: bool) -> None:
        """Follow gradients into hand-written updates. `past` is what the op wrote over, and `mixes` says that it
        brought in more than a scalar.
        """
        name = op.name
        if past is not None and (owner := past.is_gradient_of) is not None:
            op.is_gradient_of = owner
            if op.total == 0:
                self._tracker.clearing(op.where)
            elif mixes:
                owner.external = True
        elif len(op.parents) == 1 and name in vocabulary.RESCALES:
            op.update_of = op.parents[0].update_of
            op.is_gradient_of = op.parents[0].is_gradient_of if name in ("data", "detach") else None
        if name in vocabulary.UPDATES and op.gradient_of and not op.is_gradient_of:
            for parent in op.parents:
                mask = parent.reads if parent.weight is None else self._lineage.bit(parent.weight)
                if not parent.gradient_of and mask.bit_count() == 1 and mask & op.gradient_of:
                    op.update_of = next(self._lineage.weights_in(mask))
                    op.update_of.record.copy_updated_at = op.site()

    def hand_update(self, weight: Weight, sources: list[Op], in_step: bool) -> None:
        weight.note_update(sites.here().site())
        op = next(source for source in sources if source.gradient_of)
        while op.is_gradient_of is None and any(parent.gradient_of for parent in op.parents):
            op = next(parent for parent in reversed(op.parents) if parent.gradient_of)
        if op.is_gradient_of is weight and not in_step:
            self._tracker.updated_by_hand(weight, empty=op.total == 0)

    def other_write(self, name: str, weight: Weight, sources: list[Op], whole: bool) -> None:
        record = weight.record
        if not (sources or record.reached):  # it is being initialised
            return
        where = sites.here()
        self._lineage.overwrite(weight, sources, where)
        if not record.reached:
            return
        replaces = name in vocabulary.OVERWRITES or name in ("data", "setitem")
        keeps_value = not replaces or _reads_now(sources, weight)
        weight.note_write(where.site(), sources[0].name if replaces and keeps_value else name, keeps_value)
        weight.redrawn |= name in vocabulary.RANDOM and whole


def _reads_now(sources: list[Op], weight: Weight) -> bool:
    """Whether a value was computed from the weight as it is, and not from a copy of some steps ago."""
    recent = reachable(sources, lambda op: op.parents if op.time >= weight.reached_time else ())
    return any(op.weight is weight for op in recent)
