"""Read the dataflow behind a loss: where each weight's gradient stops."""

import copy

from gradwhy.evidence import Blocker, Evidence, Site
from gradwhy.observe.registry import Weight
from gradwhy.observe.source import sites
from gradwhy.observe.trace.dataflow import Op
from gradwhy.observe.trace.inert import InertTerms
from gradwhy.observe.trace.lineage import Lineage
from gradwhy.observe.trace.stops import blocker_at, stops
from gradwhy.observe.trace.terms import Term, terms


class Blame:
    def __init__(self, evidence: Evidence, lineage: Lineage) -> None:
        self._evidence = evidence
        self._inert = InertTerms(evidence, lineage)
        self._lineage = lineage
        self._terms: list[Term] = []
        self._stepped = 0
        self.wants_trace = False  # by a new inert term, which one more trace would confirm

    def examine(self, loss: Op, ops: list[Op], complete: bool) -> None:
        """`ops` are those behind the loss. `complete` says that every op since the last backward was traced."""
        for weight in self._lineage.weights_in(loss.reads):
            weight.record.reaches_loss = True
        self._terms, self._stepped = terms(loss), 0
        by_data = self._note_terms()
        if loss.reads & ~by_data:
            self._note_stops(loss, loss.reads & ~by_data)
        if complete and not loss.blind:
            self._note_dropped(loss, ops)

    def _note_stops(self, loss: Op, waiting: int) -> None:
        """A stop in a term that trains nothing is likelier to be the cause than one in a term that does its work."""
        time, idle = self._evidence.time, [term.op for term in self._terms if not term.op.joined]
        for roots in (idle, [loss]):
            found = [stop for stop in stops(roots, time) if stop.op.blocked & waiting] if waiting else []
            for stop in found:
                if stopped := stop.op.blocked & waiting:
                    blocker = blocker_at(stop, found)
                    for weight in self._lineage.weights_in(stopped):
                        weight.block(copy.copy(blocker), time)
                    waiting &= ~stopped

    def _note_terms(self) -> int:
        """Returns the weights that get a gradient from more than a penalty on their own size."""
        by_data = by_penalty = unsatisfied = 0
        for op, *_ in self._terms:
            if op.layered or op.blind:
                by_data |= op.joined
            else:
                by_penalty |= op.joined
            unsatisfied |= op.joined if op.total != 0 else 0
        if not any(term.op.layered for term in self._terms):
            by_data = by_penalty
        for weight in self._lineage.weights_in(by_data | by_penalty):
            bit = self._lineage.bit(weight)
            weight.record.penalty_only.note(not by_data & bit, self._evidence.time, self._evidence.steps)
            weight.record.satisfied = not unsatisfied & bit
        return by_data

    def _note_dropped(self, loss: Op, ops: list[Op]) -> None:
        """Weights that an op read, and whose result went nowhere."""
        lineage = self._lineage
        loose = [op for op in lineage.recent if op.joined & ~loss.reads]
        if not loose:
            return
        useful = {step for op in ops if op.where for step in op.where.path}
        functions = {code for code, _ in useful}
        lines: dict[Weight, dict[int, Site]] = {}
        for op in loose:
            if op.where is None or not op.where.stack or (op.where.library and not op.layered):
                continue  # a library that flattens the weights has not run them
            # The innermost function that also does useful work; or, below a call that does, the hook that it ran.
            path = op.where.path
            depth = next((depth for depth, step in enumerate(path) if step[0] in functions), 0)
            site = sites.resolve(op.where.stack[max(depth - (path[depth] in useful), 0)])
            for weight in lineage.weights_in(op.joined & ~loss.reads):
                if not weight.record.reaches_loss:
                    lines.setdefault(weight, {})[site.line] = site
        for weight, found in lines.items():
            last = next(reversed(found.values()))
            weight.block(Blocker("dropped", "", last, exact=len(found) == 1), self._evidence.time)

    def note_bypassed(self, loss: Op, thorough: bool) -> None:
        """Averaging over ranks fills `.grad` even if this rank's own backward gave nothing."""
        evidence = self._evidence
        for weight in self._lineage.weights_in(loss.reads):
            stopping = [blocker for blocker in weight.latest_blockers if blocker.kind not in ("shrunk", "dropped")]
            seen = any(blocker.time == evidence.time for blocker in stopping)
            if seen or thorough or not any(blocker.kind == "zero" and not blocker.flat for blocker in stopping):
                weight.record.bypassed.note(seen, evidence.time, evidence.steps)

    @property
    def awaits_verdict(self) -> bool:
        return bool(self._terms)

    def forget(self) -> None:
        """The trace ends before it is seen what the last backward was for."""
        self._terms = []

    def stepped(self, weights: list[Weight]) -> None:
        if self._terms:
            for weight in weights:
                self._stepped |= self._lineage.bit(weight)

    def judge_terms(self) -> None:
        """Only once the next backward begins is it known which weights the last one's gradients were for."""
        parts, self._terms = self._terms, []
        if parts:
            self._evidence.traces += 1
            self.wants_trace |= self._inert.judge(parts, self._stepped)
