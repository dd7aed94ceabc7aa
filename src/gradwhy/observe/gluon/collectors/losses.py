"""Gluon's losses: their values, read once the engine has them, and the kinds that its own loss blocks are."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from mxnet import autograd, gluon

from gradwhy.evidence.losses import Kind
from gradwhy.observe.collector import Backward
from gradwhy.observe.collectors import targets
from gradwhy.observe.collectors.curves import CurveCollector
from gradwhy.observe.collectors.objectives import ObjectiveCollector, Scored
from gradwhy.observe.collectors.targets import Targets
from gradwhy.observe.collectors.validation import ValidationCollector
from gradwhy.observe.gluon import arrays, measure
from gradwhy.observe.gluon.arrays import Array, arrays_in
from gradwhy.observe.gluon.store_race import StoreRace
from gradwhy.observe.loop import Loop
from gradwhy.observe.source import sites
from gradwhy.observe.trace.dataflow import Op

KINDS: dict[type, Kind] = {
    gluon.loss.SoftmaxCrossEntropyLoss: "cross-entropy",
    gluon.loss.SigmoidBinaryCrossEntropyLoss: "binary",
    gluon.loss.L2Loss: "squared",
    gluon.loss.L1Loss: "absolute",
}
MAX_UNREAD = 256


class GluonCurves(CurveCollector):
    """A loss has an element for each sample, and the curve shows their mean."""

    def __init__(self, loop: Loop, race: StoreRace) -> None:
        super().__init__(loop)
        self._race = race
        self._unread: list[tuple[list[Array], Callable[[float], object]]] = []

    def losses_of(self, backward: Backward) -> list[Array]:
        return backward.roots

    def read(self, losses: list[Array], then: Callable[[float], object]) -> None:
        if len(self._unread) >= MAX_UNREAD:
            self.catch_up()
        self._unread.append(([loss.detach() for loss in losses], then))

    def catch_up(self) -> None:
        while self._unread and not self._race.trainers:
            losses, then = self._unread.pop(0)
            found = [values for loss in losses if (values := arrays.read(loss, shared=False)) is not None]
            if found:
                then(sum(map(measure.total_of, found)) / sum(values.size for values in found))

    def before_backward(self, backward: Backward) -> None:
        self.catch_up()

    def bring_up_to_date(self, final: bool) -> None:
        self.catch_up()

    def release(self) -> None:
        self._unread = []


class LossBlocks(ObjectiveCollector):
    def __init__(self, loop: Loop, curves: GluonCurves, race: StoreRace, source: Callable[[Array], Op | None]) -> None:
        super().__init__(loop, curves)
        self._race = race
        self._source = source
        self._validation = ValidationCollector(loop, curves)

    def install(self) -> None:
        def beside_the_point() -> bool:
            return autograd.is_recording() and not self._loop.tracing

        self._loop.guard.wrap(gluon.loss.Loss, "forward", after=self._called, unless=beside_the_point)

    def _called(self, args: tuple[Any, ...], result: object, _: object) -> None:
        kind, given = KINDS.get(type(args[0])), arrays_in(args[1:])
        if kind is None or len(given) < 2 or not arrays_in(result):
            return
        if not autograd.is_recording():
            where = sites.here()
            self._validation.note(where.path, kind, where, result, arrays.size(result))
        elif len(given) == 2 and not (self.is_full or self._race.trainers) and (op := self._source(result)):
            if (batch := _targets(kind, args[0], *given)) is not None and op.total is not None:
                score = op.total / op.numel * (2 if kind == "squared" else 1)
                call = Scored(type(args[0]).__name__, sites.here(), batch, score, self._source(given[0]))
                call.teacher = self._source(given[1])
                self.note_call(op, call)


def _targets(kind: Kind, block: Any, prediction: Array, label: Array) -> Targets | None:
    if block._weight not in (None, 1) or not label.ndim or label.stype != "default":
        return None
    with autograd.pause(autograd.is_training()):
        values = arrays.read(label if arrays.is_float(label) else label.astype("float32"), shared=False)
    if values is None or not math.isfinite(values.sum(dtype=float)):
        return None
    if kind == "cross-entropy":
        classes = prediction.shape[block._axis]
        if block._sparse_label:
            counts = np.bincount(values.reshape(-1).clip(0, classes - 1).astype(int), minlength=classes)
        else:
            counts = np.moveaxis(values, block._axis, -1).reshape(-1, classes).sum(0, dtype=float)
        return targets.of_classes(counts.astype(float), len(values))
    rows = values.reshape(len(values), -1)
    down, across = targets.strides(*rows.shape)
    rows = rows[::down, ::across].astype(float)
    if kind == "binary":
        return targets.of_binary(rows, len(values), values.size, 1.0, 1.0)
    return targets.of_values(kind, rows, len(values), values.size)
