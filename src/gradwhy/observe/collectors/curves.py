"""The loss curve of each line that calls backward, with the rate, and the way that the updates go."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwhy.evidence.losses import Curve
from gradwhy.observe.collector import Backward, Collector, Step
from gradwhy.observe.loop import Loop
from gradwhy.observe.measure import Tensor
from gradwhy.observe.registry import Weight

MAX_CURVES = 16
MAX_PATHS = 64
MAX_OPTIMIZERS = 16
FEW = 3  # weights, to stand for all


@dataclass(eq=False)
class Line:
    record: Curve
    key: Hashable
    weights: set[Weight]
    paths: set[Hashable] = field(default_factory=set)
    last_step: int = -1


class CurveCollector(Collector, ABC):
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._evidence = loop.evidence
        self._curves: list[Curve] = []
        loop.evidence.curves = self._curves
        self._lines: list[Line] = []  # the latest last
        self._unstepped: list[Line] = []
        self._stepped = False
        self._held: dict[int, set[Weight]] = {}  # by the optimizer's order
        self._slopes: list[tuple[Weight, NDArray[Any], NDArray[Any]]] = []  # values and gradients at the last trace
        self.current: Curve | None = None  # of the last backward
        self.current_line: Line | None = None
        self.value: float | None = None  # its loss, if it was traced

    @abstractmethod
    def losses_of(self, backward: Backward) -> list[Tensor]:
        """None at all, if what it starts from is no loss."""

    @abstractmethod
    def read(self, losses: list[Tensor], then: Callable[[float], object]) -> None:
        """Their joint value, as soon as it can be had without waiting for a device."""

    @abstractmethod
    def catch_up(self) -> None:
        """Wait for all that is being read."""

    def after_backward(self, backward: Backward) -> None:
        self.current_line = self.current = self.value = None
        if not (losses := self.losses_of(backward)):
            return
        line, step = self._line_of(backward), self._evidence.steps
        curve = line.record
        self.repeat(line, backward.passes)
        curve.series.at(step)
        self.read(losses, functools.partial(self._note, curve, step))
        if (sampling := self._loop.tracker.sampling) or backward.traced:
            self._note_optimizers(curve, backward)
        if backward.traced:
            self.catch_up()
        if backward.traced and sampling:
            self._note_slopes(backward)

    def repeat(self, line: Line | None, passes: int = 1) -> None:
        """Count a backward from this line."""
        self.current_line, self.current = line, line.record if line else None
        if line is not None:
            curve, step = line.record, self._evidence.steps
            curve.passes, curve.steps = curve.passes + passes, curve.steps + (step != line.last_step)
            line.last_step, curve.ended = step, self._evidence.time
            if self._stepped:
                self._unstepped, self._stepped = [], False
            if line not in self._unstepped:
                self._unstepped = [*self._unstepped[-MAX_CURVES:], line]

    def repeat_step(self) -> None:
        self._stepped = True

    def _note(self, curve: Curve, step: int, value: float) -> None:
        self.value = value
        curve.series.add(step, value)

    def _line_of(self, backward: Backward) -> Line:
        """A new model on the same line, as in a sweep, has a curve of its own. So has each caller's of a helper."""
        path, key = backward.where.path, backward.where.key
        lasting = (weight for _, weight in backward.reached if weight.held or weight.record.model is not None)
        first = next(lasting, None)
        known = [line for line in reversed(self._lines) if line.key == key]
        line = next((line for line in known if path in line.paths and (first is None or first in line.weights)), None)
        if line is None:
            weights = {first, *lasting} if first else set()
            alike = (
                other
                for other in known
                if weights == other.weights or (path in other.paths and (weights & other.weights or not other.weights))
            )
            line = next(alike, None) or self._new_line(backward)
            line.weights |= weights
            line.paths = {path, *list(line.paths)[:MAX_PATHS]}
            line.record.parameters = sorted(weight.record.id for weight in line.weights)[-FEW:]
        if line is not self._lines[-1]:
            self._lines.remove(line)
            self._lines.append(line)
        return line

    def _new_line(self, backward: Backward) -> Line:
        if len(self._lines) == MAX_CURVES:
            oldest = self._lines.pop(0).record
            self._curves[:] = [curve for curve in self._curves if curve is not oldest]
        time = self._evidence.time
        self._curves.append(Curve(time, backward.where.site(), began=time))
        self._lines.append(Line(self._curves[-1], backward.where.key, set()))
        return self._lines[-1]

    def _note_optimizers(self, curve: Curve, backward: Backward) -> None:
        reached = {weight for _, weight in backward.reached}
        read = set(self._loop.lineage.weights_in(backward.loss.reads)) if backward.loss else set()
        for orders, weights in ((curve.reaches, reached), (curve.reads, read)):
            for order, held in self._held.items():
                if not weights.isdisjoint(held):
                    _note_once(orders, order)

    def after_step(self, step: Step) -> None:
        record, held = step.state.record, step.state.held
        self._stepped, self._held[record.order] = True, held
        if len(self._held) > MAX_OPTIMIZERS:
            del self._held[next(iter(self._held))]
        for line in self.lines_of(step):
            line.record.series.points[-1].add_rate(record.groups[0].rate)
            _note_once(line.record.trains, record.order)

    def lines_of(self, step: Step) -> tuple[Line, ...]:
        """Those whose gradients it uses."""
        return tuple(line for line in self._unstepped if not step.state.held.isdisjoint(line.weights))

    def _note_slopes(self, backward: Backward) -> None:
        subset = self._loop.registry.measure.subset
        for tensor, weight in backward.reached[-FEW:] if not backward.returns else ():
            if weight.home is None and tensor.grad is not None:
                values, gradient = subset(tensor), subset(tensor.grad)
                if values is not None and gradient is not None and values.shape == gradient.shape:
                    self._slopes.append((weight, values, gradient))

    def after_comparing(self, updated_by_hand: bool) -> None:
        if not self._slopes:
            return
        slopes, self._slopes = self._slopes, []
        climb = 0.0
        with np.errstate(all="ignore"):
            for weight, values, gradient in slopes:
                if weight.mark is not None and weight.mark.values.shape == values.shape:
                    climb += float(np.dot((weight.mark.values - values).astype(float), gradient))
        if self.current is not None and abs(climb) > 0:
            self.current.uphill.note(climb > 0, self._evidence.time, self._evidence.steps)


def _note_once(orders: list[int], order: int) -> None:
    if order not in orders:
        orders[:] = [*orders[1 - MAX_OPTIMIZERS :], order]
