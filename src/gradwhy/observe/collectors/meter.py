"""The figures of one weight in the history."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradwhy.observe.measure import Measures, Tensor
from gradwhy.observe.readings import Kind, Reading


class Opening(NamedTuple):
    """Before an update."""

    values: Reading
    size: Reading
    gradient: Reading  # its norm; None if there is none


UNOPENED = Opening(Reading(), Reading(math.nan), Reading(math.nan))


class Meter:
    """Measures how far one weight moves."""

    def __init__(self, measure: Measures, tensor: Tensor, exact: bool) -> None:
        self.exact = exact
        gradient = None if exact or tensor.grad is None else measure.subset(tensor.grad)
        # A sample would miss the few rows of an embedding that move, so these are summed into buckets instead.
        sparse = not exact and tensor.grad is not None and (gradient is None or (gradient == 0).mean() > 0.5)
        self.kind: Kind = "elements" if exact else "buckets" if sparse else "subset"
        self.start = getattr(measure, self.kind)(tensor)
        sampled = self.kind == "subset" and self.start is not None
        self._scale = math.sqrt(measure.count(tensor) / self.start.size) if sampled else 1.0
        self.opening = UNOPENED
        self.opened_step = 0

    def figures(self, opening: Opening, now: NDArray[Any] | None, rate: float | None) -> list[float]:
        update, drift = self._distance(now, opening.values.value), self._distance(now, self.start)
        size, gradient = opening.size.value, opening.gradient.value
        ratio = update if update in (0, math.inf) else update / size if size else math.nan
        return [gradient or 0.0, update, ratio, drift, math.nan if rate is None else rate]

    def _distance(self, now: NDArray[Any] | None, old: NDArray[Any] | None) -> float:
        if now is None or old is None or now.shape != old.shape:
            return math.nan
        with np.errstate(all="ignore"):
            change = now - old
            distance = math.sqrt(np.square(change, out=change).sum())
            if not 1e-15 < distance < 1e15:  # squares underflow and overflow, and an infinity may have stood still
                change = np.subtract(now, old, dtype=np.float64, where=now != old, out=np.zeros(now.shape))
                distance = math.sqrt(np.square(change, out=change).sum())
        return distance * self._scale if math.isfinite(distance) else math.inf
