"""`param.data()` is the live array. Finds the lines that keep it, and the signs that it was taken for a copy."""

import sys
from collections import Counter
from dataclasses import dataclass, field

from gradwhy.evidence import AliasUse, Evidence
from gradwhy.observe import names, sites
from gradwhy.observe.common.aliases import PILE, note_alias
from gradwhy.observe.common.dataflow import Op
from gradwhy.observe.common.registry import Registry, Weight
from gradwhy.observe.gluon import variables
from gradwhy.observe.gluon.arrays import Array
from gradwhy.observe.gluon.variables import Variable
from gradwhy.observe.sites import Where
from gradwhy.observe.weak import WeakIdMap

TAKES_PER_LINE = 5000


@dataclass
class _Take:
    where: Where
    age: int
    references: int = 0  # to the array, just before
    kept_at: set[int] = field(default_factory=set)  # the ages at which this line held on to it


@dataclass
class _Takes:
    by_line: dict[tuple[int, int], _Take] = field(default_factory=dict)
    unsettled: _Take | None = None


class Aliases:
    def __init__(self, evidence: Evidence, registry: Registry) -> None:
        self._evidence = evidence
        self._registry = registry
        self._takes: WeakIdMap[_Takes] = WeakIdMap()  # by variable
        self._detached: WeakIdMap[tuple[Weight, _Take]] = WeakIdMap()
        self._counts: Counter[tuple[int, int]] = Counter()
        self._last_read: tuple[object, ...] = ()
        self._last_offset = 0

    def is_spent(self, line: tuple[int, int]) -> bool:
        """A `forward` that asks for its weights at every step should not pay for it for ever."""
        return self._counts[line] > TAKES_PER_LINE

    def taken(self, variable: Variable, where: Where) -> None:
        """Called before `data()` returns. All callers get one object, so only its references show who kept it."""
        self._counts[where.key] += 1
        takes = self._takes.get(variable) or _Takes()
        self._takes[variable] = takes
        self._settle(variable, takes)
        take = takes.unsettled = takes.by_line.setdefault(where.key, _Take(where, 0))
        take.age, take.references = self._evidence.steps, sys.getrefcount(variable.array)

    def _settle(self, variable: Variable, takes: _Takes) -> None:
        take, takes.unsettled = takes.unsettled, None
        if take is not None and sys.getrefcount(variable.array) > take.references and len(take.kept_at) < PILE:
            take.kept_at.add(take.age)

    def detached(self, array: Array, result: Array) -> None:
        variable = variables.find(array)
        if variable is not None and (weight := self._registry.weights.get(variable)) is not None:
            self._detached[result.handle] = weight, _Take(sites.here(), self._evidence.steps)

    def _old(self, array: Array) -> tuple[Weight | None, _Take | None]:
        """The weight whose memory this is, and the line that has held on to it since before an update."""
        if (detached := self._detached.get(array.handle)) is not None:
            weight, takes = detached[0], [detached[1]]
        elif (variable := variables.find(array)) is not None and (known := self._registry.weights.get(variable)):
            weight, takes = known, self._holders(variable)
        else:
            return None, None
        old = [take for take in takes if take.age < self._evidence.steps and weight.record.moved]
        return weight, max(old, key=lambda take: take.age, default=None)

    def _holders(self, variable: Variable) -> list[_Take]:
        takes = self._takes.get(variable)
        return [take for take in takes.by_line.values() if take.kept_at] if takes else []

    def compared(self, first: Array, second: Array, use: AliasUse = "compared") -> None:
        (one, first_take), (other, second_take) = self._old(first), self._old(second)
        if first.handle is not second.handle:  # only the one that was detached can be the old one
            first_take, second_take = (
                take if self._detached.get(array.handle) else None
                for array, take in ((first, first_take), (second, second_take))
            )
        if one is not None and one is other and (take := second_take or first_take):
            self._report(take, use, one)

    def read(self, array: Array) -> None:
        """What numpy does cannot be seen. One line that reads the same array twice is as good as comparing."""
        weight, take = self._old(array)
        if weight is not None and (where := sites.here()).stack and (site := where.site()):
            read, offset = (weight, site.file, site.line, self._evidence.time), where.stack[0][1]
            if take is not None and read == self._last_read and offset > self._last_offset and "data()" in site.source:
                if site.source.count("data()") < site.source.count("asnumpy()"):
                    self._report(take, "compared", weight)
            self._last_read, self._last_offset = read, offset

    def written(self, weight: Weight, sources: list[Op]) -> None:
        """`average[:] = 0.9 * average + 0.1 * live`, where both are the live array."""
        parts = sources[0].parents if sources and sources[0].name == "add" else ()
        if len(parts) == 2 and all(part.name == "mul" and part.parents[0].weight is weight for part in parts):
            if (take := self._old(self._registry.weights.at(weight.key).array)[1]) is not None:
                self._report(take, "averaged", weight)

    def saving(self, value: object) -> None:
        for _, array in names.items("", value):
            if (variable := variables.find(array)) is not None and (takes := self._takes.get(variable)):
                if any(take.age == self._evidence.steps for take in takes.by_line.values()):
                    continue  # asked for just now
            weight, take = self._old(array)
            if weight is not None and take is not None:
                self._report(take, "saved", weight)

    def count_piles(self) -> bool:
        curious = False
        for variable, takes in self._takes.items():
            self._settle(variable, takes)
            weight = self._registry.weights.get(variable)
            for take in takes.by_line.values() if weight and weight.record.moved else ():
                curious |= bool(take.kept_at)
                if len(take.kept_at) >= PILE and weight is not None:
                    self._report(take, "piled", weight)
        return curious

    def _report(self, take: _Take, use: AliasUse, weight: Weight) -> None:
        note_alias(self._evidence, take.where.site(), use, weight)
