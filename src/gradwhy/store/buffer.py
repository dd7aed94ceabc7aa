"""The weights' history as it is recorded: a few figures for every parameter, and exact copies of the kept ones."""

import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FIGURES = ("gradient_norm", "update_size", "update_ratio", "drift", "learning_rate")
MAX_FIGURE_STEPS = 512
MAX_FIGURE_ROWS = 200_000  # parameters times steps
COPY_OVERHEAD = 256  # bytes of bookkeeping, which matter for a small tensor over a long run


class Figures(NamedTuple):
    """One step's. NaN is a figure that was not measured."""

    parameters: NDArray[np.int64]
    values: NDArray[np.float64]  # a row for each parameter, a column for each of FIGURES


ByStep = dict[int, Figures]


class Copy(NamedTuple):
    dtype: str
    bits: NDArray[Any]  # as int16 for bfloat16, which numpy lacks

    @property
    def size(self) -> int:
        return self.bits.nbytes + COPY_OVERHEAD

    def values(self) -> NDArray[Any]:
        if self.dtype == "bfloat16":  # the upper half of a float32, so widening is exact
            return (self.bits.reshape(-1).astype(np.int32) << 16).view(np.float32).reshape(self.bits.shape)
        return self.bits


class Changes(NamedTuple):
    """By parameter and step."""

    copies: list[tuple[int, int, Copy]]
    dropped: list[tuple[int, int]]


class HistoryBuffer:
    """Stays within its budget by doubling the distance between the copies that it keeps."""

    def __init__(self, every: int = 1, budget: int = 0, on_disk: bool = False, figures: ByStep | None = None) -> None:
        self.stride = every
        self.budget = budget
        self.size = 0
        self._on_disk = on_disk
        self._dropped: list[tuple[int, int]] = []
        self._lock = threading.Lock()  # against the thread that writes
        self._figures = figures or {}
        self._copies: dict[int, dict[int, Copy]] = {}
        self._first: dict[int, int] = {}
        self._latest: dict[int, int] = {}

    def add_figures(self, step: int, rows: dict[int, list[float]]) -> None:
        if step in self._figures:  # another optimizer of the same update
            known = self._figures[step]
            rows = {**dict(zip(known.parameters.tolist(), known.values.tolist(), strict=True)), **rows}
        self._figures[step] = Figures(np.array(list(rows), np.int64), np.array(list(rows.values()), np.float64))
        limit = min(max(MAX_FIGURE_ROWS // len(rows), 32), MAX_FIGURE_STEPS)
        if len(self._figures) > limit:
            steps = list(self._figures)
            gaps = np.subtract(steps[2:], steps[:-2])
            del self._figures[steps[1 + int(gaps.argmin())]]  # the one that is missed least

    def wants(self, step: int) -> bool:
        return step % self.stride == 0

    def add_copy(self, parameter: int, step: int, copy: Copy) -> None:
        """A step between the stride's is kept only while it is the first or the latest."""
        with self._lock:
            copies = self._copies.setdefault(parameter, {})
            self._first.setdefault(parameter, step)
            previous, self._latest[parameter] = self._latest.get(parameter), step
            if previous is not None and (previous == step or not self._stays(parameter, previous)):
                if previous in copies:
                    self.size -= copies.pop(previous).size
                else:
                    self._dropped.append((parameter, previous))
            while not self._on_disk and self.size + copy.size > self.budget and self.stride <= step:
                self._thin()
            copies[step] = copy
            self.size += copy.size

    def _stays(self, parameter: int, step: int) -> bool:
        return self.wants(step) or step in (self._first[parameter], self._latest[parameter])

    def _thin(self) -> None:
        self.stride *= 2
        for parameter, copies in self._copies.items():
            for step in [step for step in copies if not self._stays(parameter, step)]:
                self.size -= copies.pop(step).size

    def take_changes(self) -> Changes:
        """Hand the copies over to be written."""
        with self._lock:
            taken = [(number, step, copy) for number, copies in self._copies.items() for step, copy in copies.items()]
            changes = Changes(taken, self._dropped)
            self._copies, self._dropped, self.size = {}, [], 0
        return changes

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self.take_changes()  # they are the parent's to write

    def figures(self) -> ByStep:
        return dict(self._figures)

    def kept_steps(self, parameter: int) -> list[int]:
        return sorted(self._copies.get(parameter, ()))

    def copies(self, parameter: int, steps: list[int]) -> Iterator[Copy]:
        return (self._copies[parameter][step] for step in steps)

    def frozen(self) -> "HistoryBuffer":
        """As it is now, for a reader, while recording goes on. The arrays are shared, and never written to."""
        buffer = HistoryBuffer(figures=self.figures())
        with self._lock:
            buffer._copies = {number: dict(copies) for number, copies in self._copies.items()}
        return buffer
