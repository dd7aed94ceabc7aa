"""A batch of targets in a small form, and what the best constant prediction for all such batches scores on it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwhy.evidence.losses import Kind
from gradwhy.observe.measure import subset_stride

Array = NDArray[Any]
MAX_ROWS, MAX_COLUMNS = 1024, 256


@dataclass
class Targets:
    kind: Kind
    # Of a regression, a row for each sample. Else the weight of each class, along the last axis, for each output.
    values: Array
    samples: int
    count: float  # what the loss's sum is divided by for its mean
    low: float
    high: float
    width: float = 1.0  # of a Huber loss's square part

    def error(self, residuals: Array) -> float:
        size = np.abs(residuals)
        if self.kind == "huber":
            square = np.minimum(size, self.width)
            size = square * (size - square / 2)
        return float((size**2 if self.kind == "squared" else size).mean())


def strides(rows: int, columns: int) -> tuple[int, int]:
    """For a sample of a large batch."""
    return -(-rows // MAX_ROWS), subset_stride(columns, MAX_COLUMNS)


def of_values(kind: Kind, rows: Array, samples: int, count: int, width: float = 1.0) -> Targets:
    return Targets(kind, rows, samples, count, float(rows.min()), float(rows.max()), width)


def of_binary(rows: Array, samples: int, count: int, weight: Array | float, positive: Array | float) -> Targets:
    sides = [(weight * side).sum(0) for side in (positive * rows.clip(0, 1), 1 - rows.clip(0, 1))]
    mass = np.stack(sides, axis=-1) * count / rows.size
    return Targets("binary", mass, samples, count, float(rows.min()), float(rows.max()))


def of_classes(counts: Array, samples: int, weight: Array | float = 1.0, smoothing: float = 0.0) -> Targets:
    present = np.flatnonzero(counts)
    low, high = (float(present[0]), float(present[-1])) if present.size else (math.inf, -math.inf)
    mass = weight * ((1 - smoothing) * counts + smoothing * counts.mean())
    return Targets("cross-entropy", mass[None], samples, float((weight * counts).sum()), low, high)


class Pool:
    """Each output has a constant of its own, as a bias would learn, for as long as the outputs stay the same."""

    def __init__(self) -> None:
        self._sums: Array | None = None
        self._rows = 0.0
        self._merged = False  # the outputs differ between batches, so one constant serves for all
        self._scored = 0.0
        self.constant = self.optimism = 0.0

    def add(self, targets: Targets) -> float:
        """Returns the constant's score on this batch."""
        with np.errstate(all="ignore"):
            classes = targets.kind in ("cross-entropy", "binary")
            return self._add_classes(targets) if classes else self._add_values(targets)

    def _add_classes(self, targets: Targets) -> float:
        mass, sums = targets.values, self._sums
        if sums is not None and sums.shape[1] != mass.shape[1]:
            sums, self._rows = None, 0.0
        elif sums is not None and sums.shape != mass.shape:
            sums, self._merged = sums.sum(0, keepdims=True), True
        mass = mass.sum(0, keepdims=True) if self._merged else mass
        sums = self._sums = mass if sums is None else sums + mass
        self._rows += targets.count
        logs = np.log(np.where(sums > 0, sums / sums.sum(1, keepdims=True), 1))
        # Frequencies fit the targets that they were counted from better than the true ones would.
        self.optimism = float(np.count_nonzero(sums) - len(sums)) / (2 * self._rows)
        self.constant = float(-(sums * logs).sum()) / self._rows + self.optimism
        return float(-(mass * logs).sum()) / targets.count + self.optimism

    def _add_values(self, targets: Targets) -> float:
        rows, sums = targets.values, self._sums
        # A lone row may be the whole of the data, as when a net is fitted to one picture.
        self._merged |= (sums is None and len(rows) == 1) or (sums is not None and sums.shape != rows.shape[1:])
        if self._merged:
            rows, sums = rows.reshape(-1, 1), None if sums is None else sums.mean(keepdims=True)
        centre = rows.mean(0) if targets.kind == "squared" else np.median(rows, axis=0)
        sums = self._sums = len(rows) * centre + (0 if sums is None else sums)
        self._rows += len(rows)
        fitted = targets.error(rows - sums / self._rows)
        score = fitted * self._rows / max(self._rows - 1, 1)
        self._scored += score * len(rows)
        self.constant = self._scored / self._rows
        self.optimism = self.constant / self._rows
        return score
