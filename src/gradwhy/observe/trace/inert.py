"""Which terms of a loss give the weights that are then stepped nothing, and why."""

import functools
import operator
from collections.abc import Iterable
from typing import Literal

from gradwhy.evidence import Evidence, InertTerm
from gradwhy.observe.registry import Weight
from gradwhy.observe.trace import vocabulary
from gradwhy.observe.trace.dataflow import ancestry
from gradwhy.observe.trace.lineage import Lineage
from gradwhy.observe.trace.stops import Stop, blocker_at, stops
from gradwhy.observe.trace.terms import Term, mirrors, penalised

MAX_INERT_TERMS = 32


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


class InertTerms:
    def __init__(self, evidence: Evidence, lineage: Lineage) -> None:
        self._evidence, self._lineage = evidence, lineage
        self._inert: list[InertTerm] = []
        evidence.inert_terms = self._inert

    def judge(self, parts: list[Term], stepped: int) -> bool:
        """Returns whether it has found a new one, which one more trace would confirm."""
        lineage, known = self._lineage, len(self._inert)
        reads, joined = _union(term.op.reads for term in parts), _union(term.op.joined for term in parts)
        real = sum(lineage.bit(weight) for weight in lineage.weights_in(reads) if _is_real(weight))
        aimed = real & joined & stepped or real
        # A gradient that the user's code takes from a new leaf is carried on by hand, as in gradient caching.
        aimed |= sum(lineage.bit(weight) for weight in lineage.weights_in(joined & ~real) if weight.gradient_read)
        useful = [term for term in parts if term.op.joined & aimed or term.op.blind]
        idle = [term for term in parts if not (term.op.joined & aimed or term.op.blind)]
        ops = [term.op for term in useful]
        if idle and not any(mirrors(term.op, ops) for term in idle):
            shared = {op.serial for op in ancestry(ops, self._evidence.time)}
            for term in (term for term in idle if not term.op.void):  # that is 0, whatever is cut
                misdirected = bool(term.op.joined & real)
                if causes := self._causes(term, aimed if misdirected else real, shared, stepped):
                    self._note(term, causes, "misdirected" if misdirected else "graphless", stepped)
        self._judge_halfway(useful, joined & aimed)
        return len(self._inert) > known

    def _causes(self, term: Term, wanted: int, shared: set[int], stepped: int) -> list[Stop]:
        """A stop that a useful term has too is meant, unless this term puts its value through layers of its own."""
        time = self._evidence.time
        layers = (op for op in ancestry([term.op], time) if op.name in vocabulary.LAYERS and op.serial not in shared)
        behind_layers = {op.serial for op in ancestry(layers, time)}
        found = [stop for stop in stops([term.op], time) if stop.op.blocked & wanted]
        found = [stop for stop in found if stop.op.serial not in shared or stop.op.serial in behind_layers]
        return [stop for stop in found if stop.op.blocked & stepped] or found

    def _judge_halfway(self, useful: list[Term], trained: int) -> None:
        """A term trains the later layers, and the earlier ones hear only of a penalty on what they put out."""
        time, missed = self._evidence.time, _union(term.op.reads & ~term.op.joined for term in useful) & trained
        penalties: dict[int, int] = {}  # the weights behind each layer, by its serial
        for term in useful:
            if term.op.joined & missed:
                if (layer := penalised(term.op)) is None:
                    missed &= ~term.op.joined
                else:
                    penalties[layer.serial] = layer.joined
        for term in useful if missed else ():
            causes = [stop for stop in stops([term.op], time) if stop.op.blocked & missed and not any(stop.doubts)]
            causes = [stop for stop in causes if any(op.serial in penalties for op in ancestry([stop.op], time))]
            if causes and not term.op.blind and penalised(term.op) is None:
                self._note(term, causes, "halfway", missed)

    def _note(
        self, term: Term, causes: list[Stop], kind: Literal["graphless", "misdirected", "halfway"], wanted: int
    ) -> None:
        evidence, blocker, value = self._evidence, blocker_at(causes[0], causes), term.op.total or 0.0
        inert = next((known for known in self._inert if known.blocker.site == blocker.site), None)
        if inert is None:
            if len(self._inert) == MAX_INERT_TERMS:
                return
            inert = InertTerm(blocker, term.added_by.site() if term.added_by else None, [], value)
            self._inert.append(inert)
        elif inert.last_trace == evidence.traces:
            return
        else:
            inert.longest_gap = max(inert.longest_gap, evidence.traces - inert.last_trace)
        mask = _union(stop.op.blocked for stop in causes)
        inert.parameters = [weight.record.id for weight in self._lineage.weights_in(mask & wanted or mask)]
        inert.varies |= value != inert.value
        inert.blocker.rival = blocker.rival
        inert.misdirected, inert.halfway = kind == "misdirected", kind == "halfway"
        inert.value, inert.last_trace = value, evidence.traces
        inert.seen += 1


def _is_real(weight: Weight) -> bool:
    return weight.held or weight.record.model is not None or not weight.passing
