"""How far one tensor is from another, a chunk at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gradwhy.checkpoints.contents import Readable
from gradwhy.checkpoints.dtypes import Array

Advance = Callable[[int], None]  # is told the number of bytes just read


@dataclass
class Change:
    """The sizes cover the elements that are finite on both sides."""

    elements: int = 0
    changed: int = 0
    largest: float = 0.0
    norm: float = 0.0  # of new - old
    old_norm: float = 0.0
    old_non_finite: int = 0
    new_non_finite: int = 0
    beyond_rounding: bool = False  # more than a change of type explains

    @property
    def relative(self) -> float:
        if not self.norm:
            return 0.0
        return self.norm / self.old_norm if self.old_norm and math.isfinite(self.norm) else math.inf

    @property
    def share(self) -> float:
        return self.changed / self.elements if self.elements else 0.0

    def add(self, other: "Change") -> None:
        self.elements += other.elements
        self.changed += other.changed
        self.largest = max(self.largest, other.largest)
        self.norm = math.hypot(self.norm, other.norm)
        self.old_norm = math.hypot(self.old_norm, other.old_norm)
        self.old_non_finite += other.old_non_finite
        self.new_non_finite += other.new_non_finite
        self.beyond_rounding |= other.beyond_rounding


def between(old: Readable, new: Readable, advance: Advance) -> Change:
    total = Change()
    coarse = old.dtype.epsilon + new.dtype.epsilon, old.dtype.tiny + new.dtype.tiny
    with np.errstate(all="ignore"):
        for before, after in zip(old.chunks(), new.chunks(), strict=True):
            total.add(_chunk(before, after, coarse if old.dtype is not new.dtype else None))
            advance(before.size * (old.dtype.size + new.dtype.size))
    return total


def non_finite(tensor: Readable, advance: Advance) -> int:
    count = 0
    for values in tensor.chunks():
        count += _count(~np.isfinite(values))
        advance(values.size * tensor.dtype.size)
    return count


def _chunk(old: Array, new: Array, spacing: tuple[float, float] | None) -> Change:
    old_bad, new_bad, differs = ~np.isfinite(old), ~np.isfinite(new), old != new
    change = Change(old.size, old_non_finite=_count(old_bad), new_non_finite=_count(new_bad))
    if change.old_non_finite or change.new_non_finite:
        differs &= ~(np.isnan(old) & np.isnan(new))
        bad = old_bad | new_bad
        change.beyond_rounding = bool(differs[bad].any())
        old, new = old[~bad], new[~bad]
    change.changed = _count(differs)
    wide = np.result_type(old.dtype, new.dtype, np.float64)
    size = np.abs(old.astype(wide))
    change.old_norm = _norm(size)
    if change.changed:
        if np.result_type(old.dtype, new.dtype).kind in "iu":  # float64 cannot tell large integers apart
            gap = (np.maximum(old, new).astype(np.uint64) - np.minimum(old, new).astype(np.uint64)).astype(wide)
        else:
            gap = np.abs(np.subtract(new, old, dtype=wide))
        change.largest, change.norm = float(gap.max(initial=0)), _norm(gap)
        change.beyond_rounding |= spacing is None or bool((gap > (size * spacing[0] + spacing[1]) / 2).any())
    return change


def _count(flags: Array) -> int:
    return int(np.count_nonzero(flags))


def _norm(sizes: Array) -> float:
    scale = float(sizes.max(initial=0))  # squares of exploded weights would overflow
    if not 0 < scale < math.inf:
        return scale
    scaled = sizes / scale
    return scale * math.sqrt(np.einsum("i,i", scaled, scaled))
