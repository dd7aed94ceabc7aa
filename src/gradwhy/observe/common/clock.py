"""The clock. Each backward pass is a tick, and drives the pulse and the trace."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from gradwhy.evidence import GraphlessLoss, Optimizer, Site
from gradwhy.observe import schedule, sites
from gradwhy.observe.common.blame import Blame
from gradwhy.observe.common.chronicle import Chronicle
from gradwhy.observe.common.clippings import Clippings
from gradwhy.observe.common.dataflow import Op
from gradwhy.observe.common.guard import Guard
from gradwhy.observe.common.lineage import Lineage
from gradwhy.observe.common.nonfinite import NonFinite
from gradwhy.observe.common.optimizers import AnyOptimizer, Optimizers
from gradwhy.observe.common.probes import Probes, Tensor
from gradwhy.observe.common.pulse import Pair, Pulse
from gradwhy.observe.common.readings import Readings, Remote
from gradwhy.observe.common.registry import Registry
from gradwhy.observe.common.stepping import Step, Stepping
from gradwhy.observe.common.survey import Survey
from gradwhy.observe.recorder import Recorder
from gradwhy.observe.sites import Where

WAKES_PER_LINE = 4
PASSES_WITHOUT_UPDATE = 256  # `--steps` gives up after this many


@dataclass
class Pass:
    """A backward in progress."""

    roots: list[Tensor]
    inputs: list[Tensor] | None
    returns: bool  # `autograd.grad`, which leaves `.grad` alone
    ticks: bool
    where: Where
    traced: bool = False
    loss: Op | None = None
    reached: list[Pair] = field(default_factory=list)


class Mode(Protocol):
    """What shows the observer each op."""

    allowance: int  # ops that may still be traced
    traced: int


class Aliases(Protocol):
    def count_piles(self) -> bool:
        """Report lines whose aliases from many steps are all alive. Returns whether any alias has outlived a step."""


class Clock(ABC):
    """An observer adds these parts, and calls the clock from its framework's backward."""

    OPTIMIZER = "optimizer"  # what one is called if no variable names it

    guard: Guard
    survey: Survey
    lineage: Lineage
    blame: Blame
    aliases: Aliases
    non_finite: NonFinite
    mode: Mode

    def __init__(
        self,
        recorder: Recorder,
        framework: str,
        probes: Probes,
        remote: Remote | None = None,
        rates_come_late: bool = False,
    ) -> None:
        self.recorder = recorder
        self.evidence = evidence = recorder.evidence
        evidence.framework = framework
        self.registry = registry = Registry(evidence, probes)
        self.readings = Readings(probes, remote)
        self.pulse = Pulse(evidence, registry, self.readings)
        self.optimizers = Optimizers(evidence, registry, self.OPTIMIZER)
        self.clippings = Clippings(evidence, registry)
        self.schedule = schedule.Schedule(recorder.options)
        self.backward: Pass | None = None
        self.chronicle = Chronicle(recorder, registry, self.readings) if recorder.options.history else None
        self.stepping = Stepping(self, rates_come_late)
        self._halted = False
        self._can_trace = True
        self._complete = True  # every op since the last backward was traced
        self._curious = False
        self._wakes: Counter[tuple[int, int]] = Counter()
        self._woken_at: dict[tuple[int, int], int] = {}
        self.update_time = 0
        self._first_loss: float | None = None

    @property
    def tracing(self) -> bool:
        return self.mode.allowance > 0

    def start(self) -> None:
        self.guard.open, self.guard.on_interrupt = not self._halted, self._abandon
        self.pulse.ending = False
        self.recorder.on_fork = self._after_fork
        if self.chronicle is not None:
            self.chronicle.resume()
        if self.evidence.time:
            self.schedule.request_trace(self.evidence.time, self.evidence.steps)
        self._allow(schedule.OPS_BETWEEN_BACKWARDS)

    def keep_only(self, models: list[Any]) -> None:
        if models and self.chronicle is not None:
            tensors = (tensor for model in models for tensor in self._weights_below(model))
            self.chronicle.only = {weight for tensor in tensors if (weight := self.registry.weights.get(tensor))}

    @abstractmethod
    def _weights_below(self, model: Any) -> Iterable[Tensor]: ...

    def refresh_survey(self) -> None:
        if self.registry.changed:
            self.survey.refresh()

    def bring_up_to_date(self) -> None:
        """For a reader. An update by hand is otherwise only noticed by the next backward."""
        self.readings.fetch()
        if self.backward is None and not self.stepping.active:
            if self.pulse.moved_by_hand():
                self.end_stretch()
            if self.chronicle is not None:
                self.chronicle.bring_up_to_date(final=False)

    def before_loading(self) -> None:
        self.bring_up_to_date()
        if self.chronicle is not None and not self.stepping.active:
            self.chronicle.catch_up(now=True)  # the last step's values are about to be replaced

    def stop(self) -> None:
        self.guard.run(self._close)
        self.guard.open = False
        self.guard.passing.clear()
        self.mode.allowance = 0
        self.backward, self.stepping.active = None, []
        for tidy in (self._lift_trace, self.guard.patches.undo, self._let_go):
            try:
                tidy()
            except Exception as error:
                if self.guard.is_users(error):
                    raise
                self.recorder.fail(error)

    @abstractmethod
    def _lift_trace(self) -> None: ...

    def _let_go(self) -> None:
        self.lineage.clear()
        if self.chronicle is not None:
            self.chronicle.release()

    def _close(self) -> None:
        if not (self.evidence.time or self.evidence.optimizers or self.evidence.out_of_memory):
            self.evidence.parameters.clear()
            return
        self.readings.at_once = self.pulse.ending = True
        self.readings.fetch()
        self.end_stretch()
        self.pulse.note_changes()
        self.aliases.count_piles()
        self.refresh_survey()
        if self.chronicle is not None:
            self.chronicle.bring_up_to_date(final=True)

    def _after_fork(self) -> None:
        """Most children are loader workers. One that trains is traced again from its first backward."""
        self.guard.after_fork()
        if self.guard.open and not self.guard.thread.busy:
            self._allow(0)

    def _halt(self, error: Exception) -> None:
        """Evidence with a hole in it could look like a fault, so it ends here."""
        self.recorder.fail(error)
        self.guard.open, self._halted = False, True
        self.mode.allowance = 0
        self._abandon()
        self.recorder.write()

    def _abandon(self) -> None:
        """The backward or step in progress, whose end we shall not be told of."""
        self.backward, self.stepping.active = None, []
        self.readings.forget_ahead()
        self.pulse.after_backward()

    def _halt_trace(self, error: Exception) -> None:
        if self.guard.is_users(error):
            raise error
        self.recorder.fail(error)
        self._can_trace = self._complete = False
        self.mode.allowance = 0
        self.lineage.clear()

    # The trace

    def _allow(self, ops: int) -> None:
        self.mode.allowance = ops if self._can_trace else 0
        self.place_mode()

    def place_mode(self) -> None:  # noqa: B027
        """For a framework whose trace has to be switched on and off."""

    def step_ended(self, optimizer: AnyOptimizer, step: Step) -> None:  # noqa: B027
        """That of a stock optimizer, outside any backward."""

    def expect_training(self) -> None:
        """Setting up may have spent the trace's allowance before the first step came."""
        if not self.evidence.backwards and self._wakes[0, 0] < 2 * WAKES_PER_LINE:
            if self.mode.allowance < schedule.OPS_BETWEEN_BACKWARDS // 2:
                self._wakes[0, 0] += 1
                self._complete &= self.tracing
                self.mode.allowance = schedule.OPS_BETWEEN_BACKWARDS if self._can_trace else 0
        self.place_mode()

    def optimizer_built(self) -> None:
        """Names are taken now, while a layer that is about to be replaced is still in its model."""
        self.expect_training()
        if len(self.evidence.optimizers) + self.evidence.steps < 64:
            self.survey.refresh()
            self.recorder.write()

    def wake(self, where: Where) -> None:
        """The first few times that a line takes an alias of a weight, trace what becomes of it."""
        key = where.key
        if where.library is None and self._woken_at.get(key) != self.evidence.time:
            self._woken_at[key] = self.evidence.time
            self._wakes[key] += 1
            if self._wakes[key] <= WAKES_PER_LINE and not self.tracing and self.evidence.time:
                self._complete = False
                self._allow(schedule.OPS_AFTER_WAKING)

    def end_routine_trace(self) -> None:
        """For after a lone optimizer's step, which shows what the last backward was for."""
        routine = self.tracing and not self.schedule.thorough and self.evidence.time not in self._woken_at.values()
        if routine and self.blame.awaits_verdict:
            self.blame.judge_terms()
            if not (self.blame.surprised or self.pulse.surprised):
                self._complete = False
                self.lineage.clear()
                self._allow(0)
                self.schedule.look_next(self.evidence.time)  # some symptoms only show in two steps in a row

    def plan_trace(self) -> None:
        evidence, pulse = self.evidence, self.pulse
        if pulse.surprised or self.blame.surprised:
            self.schedule.request_trace(evidence.time, evidence.steps)
        if pulse.doubtful:
            self.schedule.request_look(evidence.time, evidence.steps)
        pulse.surprised = pulse.doubtful = self.blame.surprised = False
        traced, self.mode.traced = self.mode.traced, 0
        cost = traced + self.registry.probes.work.take() // schedule.ELEMENTS_PER_OP
        self._complete = self.schedule.traces(evidence.time, evidence.steps, cost, self._curious)
        if not self._complete and (traced or self.tracing):
            self.blame.forget()
            self.lineage.clear()
        self.mode.allowance = schedule.OPS_BETWEEN_BACKWARDS if self._complete and self._can_trace else 0

    # Backward

    def _open_tick(self, backward: Pass) -> bool:
        """Returns whether the ops before this backward were traced."""
        evidence, pulse, traced = self.evidence, self.pulse, self.tracing
        if traced or pulse.looking or self.schedule.look_is_due(evidence.time, evidence.steps):
            pulse.read_ahead(backward.roots)
        self.readings.at_once = traced
        self.end_stretch()
        if traced or self.schedule.looks(evidence.time, evidence.steps):
            self.refresh_survey()
            pulse.start_looking()
            self._curious = self.aliases.count_piles()
        else:
            pulse.looking = False
        self.registry.bury()
        self.check_limit()
        return traced

    def _count_tick(self, backward: Pass, sources: list[Op]) -> None:
        evidence = self.evidence
        evidence.time += 1
        evidence.backwards += 1
        evidence.last_backward, evidence.graphless = backward.where.site(), None
        if sources:
            backward.loss = sources[0] if len(sources) == 1 else self._joint(sources)
            self.blame.examine(backward.loss, self._complete)
            self.registry.publish_used()

    def _joint(self, losses: list[Op]) -> Op:
        joint = self.lineage.new("add", sites.here(), losses)
        joint.graph, joint.total = True, sum(loss.total or 0.0 for loss in losses)
        return joint

    def _note_loss(self, backward: Pass) -> None:
        if self.pulse.looking and backward.roots and (loss := self.readings.largest(backward.roots[0])) is not None:
            self._first_loss = self._first_loss or loss
            self.evidence.loss_converged = loss < 1e-6 * self._first_loss

    def end_stretch(self) -> None:
        """An update is values that differ since the last backward, whoever changed them."""
        evidence, pulse = self.evidence, self.pulse
        self.blame.judge_terms()
        if pulse.close(self._complete and self.tracing) and pulse.step_time < evidence.time:
            if not self.stepping.active and not any(
                record.steps for record in evidence.optimizers if self._is_busy(record)
            ):
                evidence.steps += 1
                self.update_time = evidence.time
                if self.chronicle is not None:
                    self.chronicle.catch_up()
            pulse.note_dry()
        if self.chronicle is not None and pulse.looking:
            self.chronicle.after_stretch()

    def _is_busy(self, record: Optimizer) -> bool:
        """Weights that move between an optimizer's steps, as in SAM, are part of its update."""
        return self.evidence.time - record.time <= max(record.longest_pause, 2)

    def _look_after_backward(self) -> None:
        self.refresh_survey()
        self.survey.note_modes()
        self.pulse.mark_newcomers()
        if self.chronicle is not None:
            self.chronicle.after_backward(self.pulse.gradients, any(step.closure for step in self.stepping.active))

    def _close_tick(self, backward: Pass, raised: bool) -> None:
        self.pulse.after_backward()
        self.lineage.next_backward(backward.loss.joined if backward.loss else 0)
        self.plan_trace()
        self.write_if_due(raised)

    def _note_graphless(self, backward: Pass, disabled_at: Site | None) -> None:
        reads = list(self.lineage.weights_in(backward.loss.reads if backward.loss else 0))
        self.survey.refresh()
        for weight in reads:
            if weight.frozen_when_read is not None:  # it may have been thawed, and frozen elsewhere, since
                weight.record.frozen_at = weight.frozen_when_read.site()
        self.evidence.graphless = GraphlessLoss(
            backward.where.site(),
            self.evidence.steps,
            traced=backward.traced,
            parameters=[weight.record.id for weight in reads],
            disabled_at=disabled_at,
        )

    def write_if_due(self, now: bool = False) -> None:
        time = self.evidence.time
        if now or (time <= 64 and time.bit_count() == 1) or not self.recorder.writing:
            self.recorder.write()

    def check_limit(self) -> None:
        limit, evidence = self.recorder.options.steps, self.evidence
        if limit is not None and not self.stepping.active:
            if evidence.steps >= limit or evidence.time - self.update_time >= max(limit, PASSES_WITHOUT_UPDATE):
                self.readings.at_once = True
                self.readings.fetch()
                self.aliases.count_piles()
                if self.chronicle is not None:
                    self.chronicle.bring_up_to_date(final=True)
                self.recorder.reach_limit()
