"""Gradient scalers, and the steps that they skip."""

import weakref
from typing import Any

import torch

from gradwhy.observe.collector import Backward, Collector
from gradwhy.observe.loop import Loop
from gradwhy.observe.optimizers import AnyOptimizer
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import private
from gradwhy.observe.weak import WeakIdMap


class ScalerCollector(Collector):
    """`hooks/scalers.py` tells it of their steps."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._unused: WeakIdMap[CallStack] = WeakIdMap()  # scalers that have not stepped yet, and where each was built
        self._promised: list[tuple[Any, int]] = []  # optimizers that a scaler was asked about, and their steps by then

    def install(self) -> None:
        self._loop.guard.wrap(torch.amp.GradScaler, "__init__", self._built)

    def _built(self, scaler: object, *_: object, **__: object) -> None:
        self._unused[scaler] = sites.here()

    def note_scaling(self) -> None:
        self._loop.evidence.scaled = True

    def stepping(self, scaler: Any, given: Any = None, *_: object, **kwargs: object) -> Any:
        given = given or kwargs.get("optimizer")
        if not (scaler.is_enabled() and hasattr(given, "param_groups")):
            return None
        self.note_scaling()
        optimizer = None if self._loop.active_steps else self._loop.optimizers.behind(given)
        if optimizer is None:
            return None
        record = self._loop.optimizers.state_of(optimizer).record
        record.scaler_site = record.scaler_site or sites.here().site()
        if (built := self._unused.pop(scaler)) is not None:
            record.scalers, record.scaler_built = record.scalers + 1, built.site()
        return optimizer, record.steps, optimizer is not given

    def _has_stepped(self, optimizer: AnyOptimizer, steps: int) -> bool:
        return self._loop.optimizers.state_of(optimizer).record.steps > steps

    def stepped(self, token: Any, _: object, error: BaseException | None) -> None:
        optimizer, steps, by_proxy = token
        stepped = self._has_stepped(optimizer, steps)
        if by_proxy and not stepped:  # fastai only asks whether it may step, and does so afterwards
            self._promised.append((weakref.ref(optimizer), steps))
        elif error is None:
            self.note_step(optimizer, stepped)

    def before_backward(self, backward: Backward) -> None:
        self.bring_up_to_date(final=True)  # a step that was promised has come by now, or never will

    def bring_up_to_date(self, final: bool) -> None:
        while final and self._promised:
            reference, steps = self._promised.pop()
            if (optimizer := reference()) is not None:
                self.note_step(optimizer, self._has_stepped(optimizer, steps))

    def note_step(self, optimizer: AnyOptimizer, stepped: bool) -> None:
        """A fused optimizer is stepped even on overflow, and then does nothing."""
        loop, state = self._loop, self._loop.optimizers.state_of(optimizer)
        record = state.record
        record.scaler_site = record.scaler_site or sites.here().site()
        if loop.tracker.sampling or not stepped or record.skipped.count:
            pairs = loop.optimizers.pairs(optimizer, state) if private.skips_by_itself(optimizer) else []

            def note() -> None:
                overflowed = any(weight.record.overflow.count and not weight.step_moved for _, weight in pairs)
                loop.tracker.note(record.skipped, not stepped or overflowed)

            loop.readings.then(note)
