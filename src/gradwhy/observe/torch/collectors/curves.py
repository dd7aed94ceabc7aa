"""Reading torch's losses: without a gradient scaler's factor, and without waiting for a device."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradwhy.observe.collector import Backward, Step
from gradwhy.observe.collectors.curves import CurveCollector
from gradwhy.observe.loop import Loop
from gradwhy.observe.torch import measure

Loss = Tensor | float
MAX_UNREAD = 1024
MAX_SCALED = 8


class TorchCurves(CurveCollector):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self.originals: list[tuple[Callable[[], object], Loss]] = []  # each with what was made of it
        self._unread = 0

    def stands_for(self, loss: Loss, scaled: Tensor | None = None) -> None:
        """The next backward is for this loss, whatever it starts from."""
        made = weakref.ref(scaled) if scaled is not None else lambda: None
        kept = Tensor.detach(loss) if isinstance(loss, Tensor) else loss
        self.originals = [*self.originals[-MAX_SCALED:], (made, kept)]

    def losses_of(self, backward: Backward) -> list[Any]:
        losses: list[Any] = backward.roots
        if self.originals:
            own = [pair for pair in self.originals if any(pair[0]() is root for root in losses)]
            losses = [loss for _, loss in own or self.originals]
            self.originals = [pair for pair in self.originals if own and not any(pair is used for used in own)]
        return losses if all(isinstance(loss, float) or loss.numel() == 1 for loss in losses) else []

    def read(self, losses: list[Any], then: Callable[[float], object]) -> None:
        self.read_each(losses, lambda values: then(sum(values)) if len(values) == len(losses) else None)

    def read_each(self, losses: Sequence[Loss], then: Callable[[list[float]], object]) -> None:
        """The mean of each that can be read."""
        readings = self._loop.readings
        tensors = [loss for loss in losses if isinstance(loss, Tensor)]
        if not any(map(readings.on_device, tensors)):
            means = (_mean(loss) if isinstance(loss, Tensor) else loss for loss in losses)
            then([mean for mean in means if mean is not None])
            return
        self._unread = self._unread + 1 if readings.pending else 0
        found = readings.ask("elements", [t if t.numel() == 1 else Tensor.detach(t).float().mean() for t in tensors])
        readings.later(lambda: then([float(reading.value[0]) for reading in found if reading.value is not None]))
        if self._unread >= MAX_UNREAD:  # a long evaluation, with no backward to fetch them
            readings.fetch()

    def add_later(self, unread: list[tuple[Any, int, Tensor]]) -> None:
        """Losses on a device, each with its line and its step."""

        def add(values: list[float]) -> None:
            for (line, step, _), value in zip(unread, values, strict=False):
                line.record.series.add(step, value)

        self.read_each([loss for *_, loss in unread], add)

    def catch_up(self) -> None:
        self._loop.readings.fetch()

    def backward_failed(self, backward: Backward, error: BaseException) -> None:
        self.release()

    def after_step(self, step: Step) -> None:
        super().after_step(step)
        if self._loop.backward is None:
            self.release()

    def release(self) -> None:
        self.originals = []


def _mean(tensor: Tensor) -> float | None:
    total = measure.total(tensor)
    return None if total is None else total / tensor.numel()
