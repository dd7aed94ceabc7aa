"""The backward passes and steps that a loop has made lately, and the cycle that they repeat."""

import collections
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from gradwhy.observe.collectors.curves import Line
from gradwhy.observe.optimizers import OptimizerState
from gradwhy.observe.registry import Weight
from gradwhy.observe.source.sites import CallStack

LONGEST = 40  # moves in one cycle

Gradients = tuple[tuple[Weight, bool], ...]  # whether each trainable weight has one


@dataclass(frozen=True, slots=True)
class Pass:
    caller: tuple[CodeType | None, int]
    path: tuple[tuple[int, int], ...]
    before: Gradients
    reached: tuple[Weight, ...]
    line: Line | None  # of its loss curve
    where: CallStack = field(compare=False)


@dataclass(frozen=True, slots=True)
class Opening:
    """Of a step that is given a closure, and so has backward passes inside it."""

    optimizer: "weakref.ref[Any]"


@dataclass(frozen=True, slots=True)
class Update:
    optimizer: "weakref.ref[Any]"
    state: OptimizerState
    held: tuple[Weight, ...]
    gradients: Gradients
    is_first: bool  # of the optimizers that share an update
    closes: bool  # an `Opening`
    lines: tuple[Line, ...]  # the curves that get its rate


Move = Pass | Opening | Update


class Moves:
    def __init__(self) -> None:
        self._recent: collections.deque[tuple[int, Move]] = collections.deque(maxlen=2 * LONGEST)

    @property
    def is_full(self) -> bool:
        return len(self._recent) == self._recent.maxlen

    def add(self, move: Move) -> None:
        self._recent.append((hash(move), move))

    def add_repeats(self, period: int, count: int) -> None:
        """The last cycle has gone on for this many moves."""
        cycle = list(self._recent)[-period:]
        self._recent.extend(cycle[index % period] for index in range(max(count - 2 * LONGEST, 0), count))

    def clear(self) -> None:
        self._recent.clear()

    def cycle(self) -> Sequence[Move]:
        """The one that has held for longest, if any has come twice. Five steps of a critic are no cycle of one step."""
        marks, best, longest = [mark for mark, _ in self._recent][::-1], 0, 0
        for period in range(2, len(marks) // 2 + 1):
            if marks[period] == marks[0]:
                pairs = enumerate(zip(marks, marks[period:], strict=False))
                held = period + next((index for index, (one, other) in pairs if one != other), len(marks) - period)
                if held >= 2 * period and held > longest:
                    best, longest = period, held
                if held == len(marks):
                    break
        return [move for _, move in self._recent][-best:] if best else ()
