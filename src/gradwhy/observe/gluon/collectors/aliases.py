"""`param.data()` is the live array. Finds the lines that keep it, and the signs that it was taken for a copy."""

import sys
from collections import Counter
from dataclasses import dataclass, field

from gradwhy.evidence import AliasUse
from gradwhy.observe.collectors.aliases import PILE, AliasCollector
from gradwhy.observe.gluon import variables
from gradwhy.observe.gluon.arrays import Array
from gradwhy.observe.gluon.variables import Variable
from gradwhy.observe.loop import Loop
from gradwhy.observe.registry import Weight
from gradwhy.observe.source import names, sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.trace.dataflow import Op
from gradwhy.observe.weak import WeakIdMap

TAKES_PER_LINE = 5000


@dataclass
class _Take:
    where: CallStack
    age: int
    references: int = 0  # to the array, just before
    kept_at: set[int] = field(default_factory=set)  # the ages at which this line held on to it


@dataclass
class _Takes:
    by_line: dict[tuple[int, int], _Take] = field(default_factory=dict)
    unsettled: _Take | None = None


class Aliases(AliasCollector):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._takes: WeakIdMap[_Takes] = WeakIdMap()  # by variable
        self._detached: WeakIdMap[tuple[Weight, _Take]] = WeakIdMap()
        self._counts: Counter[tuple[int, int]] = Counter()
        self._last_take: tuple[int, CallStack] | None = None  # the array's id, until an array is read
        self._last_read: tuple[object, ...] = ()
        self._last_offset = 0

    def is_spent(self, line: tuple[int, int]) -> bool:
        """A `forward` that asks for its weights at every step should not pay for it for ever."""
        return self._counts[line] > TAKES_PER_LINE

    def taken(self, variable: Variable, where: CallStack) -> None:
        """Called before `data()` returns. All callers get one object, so only its references show who kept it."""
        self._counts[where.key] += 1
        self._last_take = id(variable.array), where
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
            lines = self._takes.get(variable) or _Takes()
            weight, takes = known, [take for take in lines.by_line.values() if take.kept_at]
        else:
            return None, None
        old = [take for take in takes if take.age < self._evidence.steps and weight.record.moved]
        return weight, max(old, key=lambda take: take.age, default=None)

    def compared(self, first: Array, second: Array, use: AliasUse = "compared") -> None:
        (one, first_take), (other, second_take) = self._old(first), self._old(second)
        if first.handle is not second.handle:  # only the one that was detached can be the old one
            first_take = first_take if self._detached.get(first.handle) else None
            second_take = second_take if self._detached.get(second.handle) else None
        if one is not None and one is other and (take := second_take or first_take):
            self._note(take.where.site(), use, one)

    def read(self, array: Array) -> None:
        """What numpy does cannot be seen. One line that reads an array as kept and as asked for anew compares them."""
        weight, take = self._old(array)
        if weight is not None and (where := sites.here()).stack:
            line = _line(where)
            last, self._last_take = self._last_take, None
            anew = last is not None and last[0] == id(array) and _line(last[1]) == line
            read, offset = (weight, line, self._evidence.time), where.stack[0][1]
            if take is not None and (*read, not anew) == self._last_read and offset > self._last_offset:
                self._note(take.where.site(), "compared", weight)
            self._last_read, self._last_offset = (*read, anew), offset

    def written(self, weight: Weight, sources: list[Op]) -> None:
        """`average[:] = 0.9 * average + 0.1 * live`, where both are the live array."""
        if sources and sources[0].name == "reshape":  # which `[:] =` does by itself
            sources = list(sources[0].parents)
        parts = sources[0].parents if sources and sources[0].name == "add" else ()
        scaled = [part.parents[0].weight for part in parts if part.name == "mul" and part.parents]
        if len(parts) == 2 and scaled == [weight, weight]:
            if (take := self._old(self._registry.weights.at(weight.key).array)[1]) is not None:
                self._note(take.where.site(), "averaged", weight)

    def saving(self, value: object) -> None:
        for _, array in names.items("", value):
            if (variable := variables.find(array)) is not None and (takes := self._takes.get(variable)):
                if any(take.age == self._evidence.steps for take in takes.by_line.values()):
                    continue  # asked for just now
            weight, take = self._old(array)
            if weight is not None and take is not None:
                self._note(take.where.site(), "saved", weight)

    def count_piles(self) -> bool:
        curious = False
        for variable, takes in self._takes.items():
            self._settle(variable, takes)
            weight = self._registry.weights.get(variable)
            if weight is not None and weight.record.moved:
                for take in takes.by_line.values():
                    curious |= bool(take.kept_at)
                    if len(take.kept_at) >= PILE:
                        self._note(take.where.site(), "piled", weight)
        return curious


def _line(where: CallStack) -> tuple[str, int] | None:
    return (site.file, site.line) if (site := where.site()) else None
