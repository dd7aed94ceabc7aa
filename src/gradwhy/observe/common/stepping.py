"""Optimizer steps, with their quirks: closures, nesting, steps inside backward, and scalers that skip them."""

import functools
import sys
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

from gradwhy.observe import schedule, sites
from gradwhy.observe.common.optimizers import AnyOptimizer, Stepper
from gradwhy.observe.common.pulse import Pair
from gradwhy.observe.common.step_pulse import StepPulse

if TYPE_CHECKING:
    from gradwhy.observe.common.clock import Clock


@dataclass
class Step:
    stepper: Stepper
    frame: FrameType  # to notice a step that ended in an exception, which fires no hook
    pairs: list[Pair]
    closure: bool
    opaque: bool
    outermost: bool
    repeated: bool = False  # a subclass's call of `super().step()`
    rates: list[float | None] = field(default_factory=list)


class Stepping:
    def __init__(self, clock: "Clock", rates_come_late: bool) -> None:
        self._rates_come_late = rates_come_late  # the step itself asks the scheduler
        self._clock = clock
        self._evidence = clock.evidence
        self._pulse = clock.pulse
        self._step_pulse = StepPulse(clock.evidence, clock.pulse, clock.readings)
        self._optimizers = clock.optimizers
        self.active: list[Step] = []

    def drop_dead(self) -> None:
        if self.active:
            stack = {id(frame) for frame in sites.frames()}
            self.active = [step for step in self.active if id(step.frame) in stack]

    def before_step(self, optimizer: AnyOptimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.drop_dead()
        stepper = self._optimizers.stepper(optimizer)
        if self._pulse.looking or not stepper.stepped:
            self._optimizers.refresh(optimizer, stepper)
        if not stepper.stepped:
            stepper = self._optimizers.first_step(optimizer, stepper)
        closure = any(map(callable, (*args[1:], *kwargs.values())))
        own_code = _is_users_own(type(optimizer).__module__)
        pairs = self._optimizers.pairs(optimizer, stepper)
        step = Step(stepper, next(sites.frames()), pairs, closure, not (closure or own_code), not self.active)
        step.repeated = any(other.stepper is stepper for other in self.active)
        self.active.append(step)
        self._clock.place_mode()
        if step.outermost:
            if self._clock.backward is not None:
                self._clock.backward.reached += self._pulse.collect([weight for _, weight in pairs])
            elif not closure:
                self._plan_step(stepper)
            if self._pulse.looking:
                self._step_pulse.mark_start(pairs, closure)
            if (chronicle := self._clock.chronicle) is not None:
                if self._pulse.looking:
                    self._clock.refresh_survey()
                    chronicle.before_step(pairs)
                if self._optimizers.begins_update(stepper):
                    chronicle.catch_up()
        if not closure:
            self._count_step(optimizer, step)

    def _plan_step(self, stepper: Stepper) -> None:
        """A step that no backward came before moves the clock itself; a rare one must not slip between looks."""
        evidence, pulse, record = self._evidence, self._pulse, stepper.record
        if record.time == evidence.time:
            self._clock.end_stretch()
            pulse.looking = pulse.looking and (
                self._clock.tracing or self._clock.schedule.looks(evidence.time, evidence.steps)
            )
            if self._clock.schedule.looks(evidence.time, evidence.steps):
                pulse.start_looking()
            evidence.time += 1
        if record.steps < 3 or record.steps > 2 * stepper.looked_at + schedule.LOOK_GAP:
            pulse.start_looking()
        if pulse.looking:
            stepper.looked_at = record.steps
            self._clock.refresh_survey()

    def _count_step(self, optimizer: AnyOptimizer, step: Step) -> None:
        """With a closure, this comes after the step: its gradients do not exist before."""
        if step.repeated:
            return
        evidence, pulse, record = self._evidence, self._pulse, step.stepper.record
        last_time, last_backwards = record.time, step.stepper.backwards
        consumed = pulse.step_time == evidence.time
        if step.outermost:
            fed = self._step_pulse.account(step.pairs, last_time)
            self._note_unfed(step, fed, no_backward=evidence.backwards == last_backwards, consumed=consumed)
            self._clock.blame.stepped([weight for _, weight in step.pairs])
        step.stepper.backwards = evidence.backwards
        self._optimizers.count_step(step.stepper, pulse.looking)
        if not self._rates_come_late:
            step.rates = self._optimizers.note_rates(optimizer, step.stepper, pulse.looking)
        pulse.step_time = self._clock.update_time = evidence.time

    def _note_unfed(self, step: Step, fed: bool, no_backward: bool, consumed: bool) -> None:
        record, lineage = step.stepper.record, self._clock.lineage
        empty = not fed or all(tensor.grad is None for tensor, _ in step.pairs)
        waiting = None
        if self._clock.tracing and empty:
            held = sum(lineage.bit(weight) for weight in {weight for _, weight in step.pairs})
            waiting = next((op for op in reversed(lineage.losses) if op.joined & held), None)
            lineage.losses = [op for op in lineage.losses if not op.joined & held]
        unfed = (not fed and no_backward) or (waiting is not None and (consumed or fed))
        if unfed and waiting is not None:
            record.waiting_loss = waiting.site()
        if unfed or not empty or self._clock.tracing:
            self._pulse.note(record.unfed, unfed)

    def after_step(self, optimizer: AnyOptimizer, *_: object) -> None:
        if not self.active:
            return
        step, pulse = self.active.pop(), self._pulse
        if step.closure:
            self._count_step(optimizer, step)
        if self._rates_come_late:
            step.rates = self._optimizers.note_rates(optimizer, step.stepper, pulse.looking)
        if step.outermost:
            self._optimizers.after_step(optimizer, step.stepper)
            if pulse.looking:
                self._step_pulse.settle(step.pairs, step.rates, custom=not (step.opaque or step.closure))
                site = step.stepper.record.step_site
                self._clock.readings.then(functools.partial(self._clock.non_finite.after_step, step.pairs, site))
            if self._clock.chronicle is not None:
                self._clock.chronicle.after_step(step.pairs, step.rates, pulse.looking, step.closure)
            if self._clock.backward is None:
                if step.stepper.backwards == 0 or step.stepper.record.unfed.count:
                    self._clock.plan_trace()
                self._clock.write_if_due()
                if self._optimizers.update_is_whole():
                    self._clock.check_limit()
                if step.opaque:
                    self._clock.step_ended(optimizer, step)
        self._clock.place_mode()

    def before_scaled_step(self, scaler: Any, optimizer: Any = None, *_: object, **kwargs: object) -> Any:
        optimizer = optimizer or kwargs.get("optimizer")
        if not (scaler.is_enabled() and hasattr(optimizer, "param_groups")):
            return None
        stepper = self._optimizers.stepper(optimizer)
        self._optimizers.note_scaler(stepper, scaler)
        return optimizer, stepper.record.steps

    def after_scaled_step(self, token: Any, _: object, error: BaseException | None) -> None:
        """A fused optimizer is stepped even on overflow, and then does nothing."""
        optimizer, steps = token
        stepper = self._optimizers.stepper(optimizer)
        stepped = stepper.record.steps > steps
        if error is None and (self._pulse.looking or not stepped):
            pairs = self._optimizers.pairs(optimizer, stepper)

            def note() -> None:
                overflowed = any(weight.record.overflow.count and not weight.step_moved for _, weight in pairs)
                self._pulse.note(stepper.record.skipped, not stepped or overflowed)

            self._clock.readings.then(note)


@functools.cache
def _is_users_own(module: str) -> bool:
    return sites.kind_of(getattr(sys.modules.get(module), "__file__", None) or "<user>") == sites.USER
