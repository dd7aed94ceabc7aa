"""Read the dataflow behind a loss: where each weight's gradient stops, and which terms give none."""

import math
from typing import NamedTuple

from gradwhy.evidence import Blocker, Evidence, InertTerm, Mark, Site
from gradwhy.observe import sites
from gradwhy.observe.common import vocabulary
from gradwhy.observe.common.dataflow import Op, ancestry
from gradwhy.observe.common.lineage import Lineage
from gradwhy.observe.common.registry import Weight

MAX_INERT_TERMS = 32


class Route(NamedTuple):
    """How well an op's value gets to the loss. Less is better, field by field."""

    guesses: int = 0
    gaps: int = 0
    spread: float = 0.0  # a statistic that is broadcast carries less of a value than the value itself does


class Stop(NamedTuple):
    op: Op
    route: Route
    rewrap: Op | None


class Term(NamedTuple):
    op: Op
    added_by: Op | None


def stops(roots: list[Op], time: int) -> list[Stop]:
    """The ops behind these at which some gradient stops, the likeliest cause first."""
    best: dict[int, tuple[Route, Op | None]] = {root.serial: (Route(), None) for root in roots}
    found = []
    for op in ancestry(roots, time):
        route, rewrap = best[op.serial]
        if op.gap is not None:
            found.append(Stop(op, route, rewrap))
        for parent in op.parents:
            spread = math.log(max(op.numel / max(parent.numel, 1), 1))
            onward = Route(route.guesses + op.guessed, route.gaps + (op.gap is not None), route.spread + spread)
            if parent.serial not in best or onward < best[parent.serial][0]:
                best[parent.serial] = onward, op if op.rewrap and not (rewrap and op.guessed) else rewrap
    return sorted(found, key=lambda stop: (stop.route, -stop.op.serial))


def blocker_at(stop: Stop) -> Blocker:
    assert stop.op.gap is not None
    kind, name, site = stop.op.gap
    own = stop.op.site()
    related = [Mark(own, "this ran without a graph")] if site and own and own.line != site.line else []
    site = site or own
    again = stop.rewrap.site() if stop.rewrap else None
    if again and site and (again.file, again.line) != (site.file, site.line):
        related.append(Mark(again, "the value comes back here, without its history"))
    return Blocker(kind, name, site, related, exact=not stop.route.guesses, flat=kind == "zero", node=stop.op.node)


def terms(loss: Op) -> list[Term]:
    """Split a loss into what is added up, through means, signs and scalar factors."""
    found, seen, waiting = [], set(), [Term(loss, None)]
    while waiting:
        op, added_by = term = waiting.pop()
        if op.serial in seen:
            continue
        seen.add(op.serial)
        parents = [parent for parent in op.parents if parent.reads]
        live = [parent for parent in parents if parent.graph or parent.joined]
        if not op.graph or op.gap is not None or not parents:
            found.append(term)
        elif op.name == "add" or (op.name == "sub" and op.numel == 1) or op.name in ("stack", "cat"):
            waiting += [Term(parent, op) for parent in parents]
        elif op.name in vocabulary.LINEAR or (op.name in vocabulary.PRODUCTS and _is_scaling(op, parents, live)):
            waiting.append(Term(live[0] if live else parents[0], added_by))
        else:
            found.append(term)
    return found


def _is_scaling(op: Op, parents: list[Op], live: list[Op]) -> bool:
    return len(live) == 1 and not op.weighted and all(parent.numel == 1 for parent in parents if parent is not live[0])


class Blame:
    def __init__(self, evidence: Evidence, lineage: Lineage) -> None:
        self._evidence = evidence
        self._lineage = lineage
        self._terms: list[Term] = []
        self._stepped = 0
        self.surprised = False  # by a new inert term, which one more trace would confirm

    def examine(self, loss: Op, complete: bool) -> None:
        """`complete` says that every op since the last backward was traced."""
        lineage, evidence = self._lineage, self._evidence
        for weight in lineage.weights_in(loss.reads):
            weight.record.reaches_loss = weight.record.read = True
        self._terms, self._stepped = terms(loss), 0
        by_data = self._note_terms()
        if loss.reads & ~by_data:
            waiting = ~by_data
            for stop in stops([loss], evidence.time):
                for weight in lineage.weights_in(stop.op.blocked & waiting):
                    weight.block(blocker_at(stop), evidence.time)
                waiting &= ~stop.op.blocked
        if complete and not loss.blind:
            self._note_dropped(loss)

    def _note_terms(self) -> int:
        """Returns the weights that get a gradient from more than a penalty on their own size."""
        by_data = by_penalty = unsatisfied = 0
        for op, _ in self._terms:
            if op.layered or op.blind:
                by_data |= op.joined
            else:
                by_penalty |= op.joined
            unsatisfied |= op.joined if op.total != 0 else 0
        if not any(op.layered for op, _ in self._terms):
            by_data = by_penalty
        for weight in self._lineage.weights_in(by_data | by_penalty):
            bit = self._lineage.bit(weight)
            weight.record.penalty_only.note(not by_data & bit, self._evidence.time, self._evidence.steps)
            weight.record.satisfied = not unsatisfied & bit
        return by_data

    def _note_dropped(self, loss: Op) -> None:
        """Weights that an op read, and whose result went nowhere."""
        lineage = self._lineage
        loose = [op for op in lineage.recent if op.joined & ~loss.reads]
        if not loose:
            return
        useful = {step for op in ancestry([loss], self._evidence.time) if op.where for step in op.where.path}
        functions = {code for code, _ in useful}
        lines: dict[Weight, dict[int, Site]] = {}
        for op in loose:
            if op.where is None or not op.where.stack:
                continue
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
        if not parts:
            return
        self._evidence.traces += 1
        reads = joined = 0
        for op, _ in parts:
            reads, joined = reads | op.reads, joined | op.joined
        real = sum(self._lineage.bit(weight) for weight in self._lineage.weights_in(reads) if _is_real(weight))
        aimed = real & joined & self._stepped or real
        # A gradient that the user's code takes from a new leaf is carried on by hand, as in gradient caching.
        relayed = (weight for weight in self._lineage.weights_in(joined & ~real) if weight.gradient_read)
        aimed |= sum(map(self._lineage.bit, relayed))
        useful = [term.op for term in parts if term.op.joined & aimed or term.op.blind]
        idle = [term for term in parts if not (term.op.joined & aimed or term.op.blind)]
        if not idle or any(_mirrors(term.op, useful) for term in idle):
            return
        time = self._evidence.time
        shared = {op.serial for op in ancestry(useful, time)}
        for term in idle:
            misdirected = bool(term.op.joined & real)
            causes = [stop for stop in stops([term.op], time) if stop.op.blocked & (aimed if misdirected else real)]
            causes = [stop for stop in causes if stop.op.serial not in shared]
            if causes:
                self._note_inert(term, causes, misdirected)

    def _note_inert(self, term: Term, causes: list[Stop], misdirected: bool) -> None:
        evidence, blocker, mask = self._evidence, blocker_at(causes[0]), 0
        for stop in causes:
            mask |= stop.op.blocked
        value = term.op.total or 0.0
        inert = next((known for known in evidence.inert_terms if known.blocker.site == blocker.site), None)
        if inert is None:
            if len(evidence.inert_terms) == MAX_INERT_TERMS:
                return
            inert = InertTerm(blocker, term.added_by.site() if term.added_by else None, [], value)
            evidence.inert_terms.append(inert)
            self.surprised = True
        elif inert.last_trace == evidence.traces:
            return
        else:
            inert.longest_gap = max(inert.longest_gap, evidence.traces - inert.last_trace)
        inert.parameters = [weight.record.id for weight in self._lineage.weights_in(mask)]
        inert.varies |= value != inert.value
        inert.value, inert.misdirected, inert.last_trace = value, misdirected, evidence.traces
        inert.seen += 1


def _is_real(weight: Weight) -> bool:
    return weight.held or weight.record.model is not None or not weight.passing


def _mirrors(idle: Op, useful: list[Op]) -> bool:
    """`hard + soft - soft.detach()`: the constant is there to cancel the value of a term that gives the gradient."""
    serials = {op.serial for op in useful}
    serials |= {op.parents[0].serial for op in useful if op.name in vocabulary.LINEAR and op.parents}
    near = [idle]
    for _ in range(4):
        near = [parent for op in near for parent in op.parents][:16]
        if any(op.serial in serials for op in near):
            return True
    return False
