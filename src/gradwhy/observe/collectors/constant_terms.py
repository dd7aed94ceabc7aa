"""Terms of a loss whose value never changes, as one that adds up a whole softmax."""

import math
from collections.abc import Hashable

from gradwhy.evidence.gradients import ConstantTerm
from gradwhy.observe.collector import Backward, Collector
from gradwhy.observe.loop import Loop, LoopPart
from gradwhy.observe.trace import objective
from gradwhy.observe.trace.dataflow import Op
from gradwhy.observe.trace.terms import Term, is_distance, terms
from gradwhy.observe.trace.vocabulary import names

MAX_LINES = 64
ROUNDING = 1e-6
# A term may rest at one of these for as long as it is met, as with free bits or a margin.
BOUNDS = names("clamp clamp_min clamp_max max maximum min minimum relu where hardtanh")


class ConstantTerms(LoopPart, Collector):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._evidence.constant_terms = []
        self._lines: dict[Hashable, ConstantTerm | None] = {}  # None once it has changed

    def after_backward(self, backward: Backward) -> None:
        if backward.loss is None or backward.loss.total is None or len(found := terms(backward.loss)) < 2:
            return
        for term in found:
            op = term.op.void or term.number
            if op.where and op.where.library is None and (term.op.void or (term.op.layered and term.op.joined)):
                key, value = op.where.key, term.number.total or 0.0
                if key not in self._lines and len(self._lines) < MAX_LINES:
                    self._lines[key] = self._begin(term, op, backward.loss.total)
                if (constant := self._lines.get(key)) is not None:
                    same = bool(term.op.void) or math.isclose(value, constant.value, rel_tol=ROUNDING)
                    self._lines[key] = constant if same else None
                    self._note(constant, backward.loss.total)
        self._evidence.constant_terms = [each for each in self._lines.values() if each and each.seen > 1]

    def needs_traces(self) -> bool:
        return any(self._lines.values())

    def _begin(self, term: Term, op: Op, loss: float) -> ConstantTerm | None:
        if term.op.void:
            if term.op.joined or not is_distance(term.op, self._evidence.time):
                return None
        elif not term.number.total or any(each.name in BOUNDS for each in objective.tail(term.op, ["softmax"])):
            return None
        added_at = term.added_by.site() if term.added_by else None
        constant = ConstantTerm(op.site(), added_at, term.number.total or 0.0, self._evidence.steps)
        constant.parameters = [weight.record.id for weight in self._loop.lineage.weights_in(term.op.joined)]
        constant.is_void, constant.lowest_loss, constant.highest_loss = bool(term.op.void), loss, loss
        return constant

    def _note(self, constant: ConstantTerm, loss: float) -> None:
        constant.seen += not constant.seen or constant.last_step != self._evidence.steps
        constant.last_step = self._evidence.steps
        constant.lowest_loss, constant.highest_loss = min(constant.lowest_loss, loss), max(constant.highest_loss, loss)
