"""The sequence of one optimizer step, with its quirks: closures, nesting, and steps inside backward."""

import functools
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from gradwhy.observe.collector import Step
from gradwhy.observe.hooks import garbage
from gradwhy.observe.loop import Loop, LoopPart
from gradwhy.observe.optimizers import AnyOptimizer, OptimizerState
from gradwhy.observe.registry import Weight
from gradwhy.observe.schedule import FIRST_SAMPLES
from gradwhy.observe.source import sites


class Stepping(LoopPart):
    def __init__(self, loop: Loop, rates_come_late: bool) -> None:
        super().__init__(loop)
        self._rates_come_late = rates_come_late

    @garbage.paused
    def before_step(self, optimizer: AnyOptimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._loop.drop_dead_steps()
        state = self._optimizers.state_of(optimizer)
        if self._tracker.sampling or not state.stepped:
            self._optimizers.refresh(optimizer, state)
        if not state.stepped:
            state = self._optimizers.first_step(optimizer, state)
        closure = has_closure(args, kwargs)
        own_code = _is_users_own(type(optimizer).__module__)
        pairs = self._optimizers.pairs(optimizer, state)
        step = Step(state, next(sites.frames()), pairs, closure, not (closure or own_code), not self._loop.active_steps)
        step.is_stock = not own_code
        step.repeated = any(other.state is state for other in self._loop.active_steps)
        self._loop.active_steps.append(step)
        self._loop.place_mode()
        if step.outermost:
            if self._loop.backward is not None:
                self._loop.backward.reached += self._tracker.collect([weight for _, weight in pairs])
            elif not closure:
                self._plan_step(state)
            if self._tracker.sampling:
                self._tracker.mark_start(pairs, closure)
            elif step.opaque and self._loop.is_glancing:
                self._loop.glances.before_step(pairs)
            for collector in self._loop.collectors:
                collector.before_step(step)
            self._loop.step_begins(optimizer, step)
        if not closure:
            self._count_step(optimizer, step)

    def _plan_step(self, state: OptimizerState) -> None:
        """A step that no backward came before is a moment of its own; a rare one must not slip between samples."""
        evidence, tracker, record = self._evidence, self._tracker, state.record
        if record.time == evidence.time:
            self._loop.compare_weights()
            if self._loop.schedule.samples(evidence.time, evidence.steps):
                tracker.start_sampling()
            elif not self._loop.tracing:
                tracker.sampling = False
            self._loop.count_time()
        is_new = record.steps < FIRST_SAMPLES + (not self._loop.glances.sufficed)
        if is_new or state.quiet_steps < 0:
            tracker.start_sampling()
        if tracker.sampling:
            state.sampled_at = record.steps
            self._loop.scan_models()

    def _count_step(self, optimizer: AnyOptimizer, step: Step) -> None:
        """With a closure, this comes after the step: its gradients do not exist before."""
        if step.repeated:
            return
        evidence, tracker, record = self._evidence, self._tracker, step.state.record
        last_time, last_backwards = record.time, step.state.backwards
        consumed = tracker.step_time == evidence.time
        if step.outermost:
            fed = self._tracker.account(step.pairs, last_time)
            self._note_unfed(step, fed, no_backward=evidence.backwards == last_backwards, consumed=consumed)
            self._loop.blame.stepped([weight for _, weight in step.pairs])
        step.is_first = self._count_update(step.state)
        if not self._rates_come_late:
            step.rates = self._optimizers.note_rates(optimizer, step.state, tracker.sampling)

    def _count_update(self, state: OptimizerState) -> bool:
        state.backwards = self._evidence.backwards
        if begins := self._optimizers.begins_update(state):
            self._tracker.note_unstepped(self._optimizers.passed_over(state))
        self._loop.count_update(begins)
        self._optimizers.count_step(state, self._tracker.sampling)
        self._tracker.step_time = self._evidence.time
        return begins

    def _note_unfed(self, step: Step, fed: bool, no_backward: bool, consumed: bool) -> None:
        record, lineage = step.state.record, self._loop.lineage
        empty = not fed or all(weight.gradient_for_step(tensor) is None for tensor, weight in step.pairs)
        waiting = None
        if self._loop.tracing and empty:
            held = sum(lineage.bit(weight) for weight in {weight for _, weight in step.pairs})
            waiting = next((op for op in reversed(lineage.losses) if op.joined & held), None)
            lineage.losses = [op for op in lineage.losses if not op.joined & held]
        unfed = (not fed and no_backward) or (waiting is not None and consumed)
        if unfed and waiting is not None:
            record.waiting_loss = waiting.site()
        if unfed or not empty or self._loop.tracing:
            self._tracker.note(record.unfed, unfed)

    @garbage.paused
    def after_step(self, optimizer: AnyOptimizer, *_: object) -> None:
        if not self._loop.active_steps:
            return
        step, tracker = self._loop.active_steps.pop(), self._tracker
        if step.closure:
            self._count_step(optimizer, step)
        if self._rates_come_late:
            step.rates = self._optimizers.note_rates(optimizer, step.state, tracker.sampling)
        if step.outermost:
            self._optimizers.after_step(optimizer, step.state)
            if tracker.sampling:
                self._tracker.settle(step.pairs, step.rates, custom=not (step.opaque or step.closure))
            for collector in self._loop.collectors:
                collector.after_step(step)
            if self._loop.backward is None:
                if step.state.backwards == 0 or step.state.record.unfed.count:
                    self._loop.plan_trace()
                self._loop.write_if_due(after_step=True)
                if self._optimizers.update_is_whole():
                    self._loop.check_limit()
                if step.is_stock:
                    self._loop.step_ended(optimizer, step)
        self._loop.place_mode()

    def repeat(self, state: OptimizerState, held: Sequence[Weight], gradients: Sequence[tuple[Weight, bool]]) -> None:
        """One that has been on the fast path, at a rate in the same `rate_range` as the last."""
        self._tracker.repeat_step(held, gradients, state.record.time)
        self._tracker.note(state.record.unfed, False)
        self._count_update(state)
        for group in state.record.groups:
            group.relative_rate.repeat(1, self._evidence.time)

    def reopen(self, optimizer: AnyOptimizer, frame: FrameType) -> None:
        """The fast path has ended inside the closure of this one's step."""
        state = self._optimizers.state_of(optimizer)
        self._loop.active_steps.append(Step(state, frame, self._optimizers.pairs(optimizer, state), True, False, True))


def has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """The arguments of a step begin with its optimizer."""
    return any(map(callable, (*args[1:], *kwargs.values())))


@functools.cache
def _is_users_own(module: str) -> bool:
    return sites.kind_of(getattr(sys.modules.get(module), "__file__", None) or "<user>") == sites.USER
