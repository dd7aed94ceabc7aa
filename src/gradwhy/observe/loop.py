"""The sequence of one backward pass, for every framework, and the only place where passes and steps are counted."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

from gradwhy.evidence import Optimizer
from gradwhy.observe import schedule
from gradwhy.observe.collector import Backward, Collector, Step
from gradwhy.observe.glances import Glances
from gradwhy.observe.hooks import garbage
from gradwhy.observe.hooks.guard import Guard
from gradwhy.observe.measure import Measures, Tensor
from gradwhy.observe.models import ModelScan
from gradwhy.observe.optimizers import AnyOptimizer, Optimizers
from gradwhy.observe.readings import DeviceBatch, Readings
from gradwhy.observe.recording.recorder import Recorder
from gradwhy.observe.registry import Registry, Weight
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.trace.blame import Blame
from gradwhy.observe.trace.dataflow import Op, ancestry
from gradwhy.observe.trace.lineage import Lineage
from gradwhy.observe.tracker import Tracker

WAKES_PER_LINE = 4
PASSES_WITHOUT_UPDATE = 256  # `--steps` gives up after this many


class Mode(Protocol):
    """What shows the observer each op."""

    allowance: int  # ops that may still be traced
    traced: int


class Loop(ABC):
    """A framework's observer adds these parts, fills in the abstract methods, and calls the loop from its hooks."""

    OPTIMIZER = "optimizer"  # what one is called if no variable names it

    guard: Guard
    model_scan: ModelScan
    lineage: Lineage
    blame: Blame
    mode: Mode

    def __init__(self, recorder: Recorder, framework: str, measure: Measures, device_batch: DeviceBatch | None) -> None:
        self.recorder = recorder
        self.evidence = evidence = recorder.evidence
        evidence.framework = framework
        self.registry = registry = Registry(evidence, measure)
        self.readings = Readings(measure, device_batch)
        self.tracker = Tracker(evidence, registry, self.readings)
        self.optimizers = Optimizers(evidence, registry, self.OPTIMIZER)
        self.schedule = schedule.Schedule(recorder.options)
        self.glances = Glances(evidence, registry, self.readings, self.tracker, self.optimizers, self.schedule)
        self.collectors: list[Collector] = []
        self.backward: Backward | None = None  # in progress
        self.active_steps: list[Step] = []  # outermost first
        self.update_time = 0
        self.curious = False  # a collector would like the first trace to go on for longer
        self._halted = False
        self._can_trace = True
        self._complete = True  # every op since the last backward was traced
        self._wakes: Counter[tuple[int, int]] = Counter()
        self._idle_runs: Counter[Weight] = Counter()
        self._woken_at: dict[tuple[int, int], int] = {}

    @property
    def tracing(self) -> bool:
        return self.mode.allowance > 0

    # Starting and stopping

    def start(self) -> None:
        for collector in self.collectors:
            collector.install()
        self.guard.open, self.guard.on_interrupt = not self._halted, self._abandon
        self.tracker.ending = False
        self.recorder.on_fork = self._after_fork
        if self.evidence.time:
            self.schedule.request_trace(self.evidence.time, self.evidence.steps)
        self._allow(schedule.OPS_BETWEEN_BACKWARDS)

    def scan_models(self) -> None:
        if self.registry.changed:
            self.model_scan.refresh()

    def bring_up_to_date(self) -> None:
        """For a reader. An update by hand is otherwise only noticed by the next backward."""
        self.readings.fetch()
        if self.backward is None and not self.active_steps:
            if self.tracker.moved_by_hand():
                self.compare_weights()
            for collector in self.collectors:
                collector.bring_up_to_date(final=False)

    def before_loading(self) -> None:
        self.bring_up_to_date()
        for collector in self.collectors if not self.active_steps else ():
            collector.before_loading()

    def stop(self) -> None:
        self.guard.run(self._close)
        self.guard.open = False
        self.guard.passing.clear()
        self.mode.allowance = 0
        self.backward, self.active_steps = None, []
        releases = (collector.release for collector in self.collectors)
        for tidy in (self._lift_trace, self.guard.patches.undo, self.lineage.clear, *releases):
            try:
                tidy()
            except Exception as error:
                if self.guard.is_users(error):
                    raise
                self.recorder.fail(error)

    def _close(self) -> None:
        if not (self.evidence.time or self.evidence.optimizers or self.evidence.out_of_memory):
            self.registry.forget_all()
            return
        self.readings.at_once = self.tracker.ending = True
        self.readings.fetch()
        self.compare_weights()
        self.tracker.note_changes()
        self.scan_models()
        for collector in self.collectors:
            collector.bring_up_to_date(final=True)

    def _after_fork(self) -> None:
        """Most children are loader workers. One that trains is traced again from its first backward."""
        self.guard.after_fork()
        if self.guard.open and not self.guard.thread.busy:
            self.end_trace()

    def _halt(self, error: Exception) -> None:
        """Evidence with a hole in it could look like a fault, so it ends here."""
        self.recorder.fail(error)
        self.guard.open, self._halted = False, True
        self.mode.allowance = 0
        self._abandon()
        self.recorder.write()

    def _abandon(self) -> None:
        """The backward or step in progress, whose end we shall not be told of."""
        self.backward, self.active_steps = None, []
        self.readings.forget_ahead()
        self.tracker.after_backward()

    def _halt_trace(self, error: Exception) -> None:
        if self.guard.is_users(error):
            raise error
        self.recorder.fail(error)
        self._can_trace = self._complete = False
        self.mode.allowance = 0
        self.blame.forget()
        self.lineage.clear()

    # The trace

    def _allow(self, ops: int) -> None:
        self.mode.allowance = ops if self._can_trace else 0
        self.place_mode()

    def trace_set_up(self) -> None:
        """In a fork that is about to run the script from its first line."""
        self._allow(schedule.OPS_BETWEEN_BACKWARDS)

    def end_trace(self) -> None:
        self._allow(0)

    def ran_without_graph(self, weight: Weight) -> None:
        """A model that only acts, over and over, before training begins shows nothing new."""
        if not self.evidence.backwards and self.recorder.options.trace_from is None:
            self._idle_runs[weight] += 1
            runs, spent = self._idle_runs[weight], schedule.OPS_BETWEEN_BACKWARDS - self.mode.allowance
            if runs >= schedule.IDLE_RUNS or (runs >= schedule.FEWEST_IDLE_RUNS and spent > schedule.HEAVY_TRACE):
                self.mode.allowance = 0
                self._idle_runs.clear()

    def expect_training(self) -> None:
        """Setting up may have spent the trace's allowance before the first step came."""
        if not self.evidence.backwards and self._wakes[0, 0] < 2 * WAKES_PER_LINE:
            if self.mode.allowance < schedule.OPS_BETWEEN_BACKWARDS // 2:
                self._wakes[0, 0] += 1
                self._complete &= self.tracing
                self.mode.allowance = schedule.OPS_BETWEEN_BACKWARDS if self._can_trace else 0
        self.place_mode()

    @garbage.paused
    def optimizer_built(self) -> None:
        """Names are taken now, while a layer that is about to be replaced is still in its model."""
        for collector in self.collectors:
            collector.optimizer_built()
        self.expect_training()
        if len(self.evidence.optimizers) + self.evidence.steps < 64:
            self.model_scan.refresh()
            self.recorder.write()

    def wake(self, where: CallStack) -> None:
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
        time = self.evidence.time
        routine = self.tracing and self.schedule.is_routine(time, self.evidence.steps)
        if routine and time not in self._woken_at.values() and self.blame.awaits_verdict:
            self.blame.judge_terms()
            if not (self.blame.wants_trace or self.tracker.wants_trace):
                self._complete = False
                self.lineage.clear()
                self._allow(0)
                self.schedule.end_routine_trace(time, self.tracker.sampling)

    def plan_trace(self, graph: tuple[int, int] | None = None) -> None:
        """`graph` is the number of ops and of weights behind the loss, after a backward that was traced."""
        evidence, tracker = self.evidence, self.tracker
        if tracker.wants_trace or self.blame.wants_trace:
            self.schedule.request_trace(evidence.time, evidence.steps)
        if tracker.wants_sample:
            self.schedule.request_sample(evidence.time, evidence.steps)
        tracker.wants_trace = tracker.wants_sample = self.blame.wants_trace = False
        traced, self.mode.traced = self.mode.traced, 0
        cost = traced + self.registry.measure.work.take() // schedule.ELEMENTS_PER_OP
        if graph is not None:
            self.schedule.note_graph(evidence.time, *graph)
        self._complete = self.schedule.traces(evidence.time, evidence.steps, cost, self.curious)
        if not self._complete and (traced or self.tracing):
            self.blame.forget()
            self.lineage.clear()
        self.mode.allowance = schedule.OPS_BETWEEN_BACKWARDS if self._complete and self._can_trace else 0

    # Counting

    def count_time(self) -> None:
        """For a step that no backward came before."""
        self.evidence.time += 1

    def count_update(self, updates: int = 1) -> None:
        self.evidence.steps += updates
        self.update_time = self.evidence.time

    def count_passes(self, passes: int) -> None:
        """For the fast path, which takes them back again before it has them repeated."""
        self.evidence.time += passes
        self.evidence.backwards += passes

    def repeat_backward(
        self, where: CallStack, before: Sequence[tuple[Weight, bool]], reached: Sequence[Weight]
    ) -> None:
        """One that has been on the fast path. `before` says which weights had a gradient when it began."""
        self.count_passes(1)
        self.evidence.last_backward = where.site()
        self.tracker.repeat_backward(where, before, reached)

    def drop_dead_steps(self) -> None:
        if self.active_steps:
            stack = {id(frame) for frame in sites.frames()}
            self.active_steps = [step for step in self.active_steps if id(step.frame) in stack]

    # Backward

    @garbage.paused
    def before_backward(
        self, roots: list[Tensor], inputs: list[Tensor] | None, returns: bool, where: CallStack | None = None
    ) -> Backward | None:
        if self.backward is not None:
            if self.backward.thread != threading.get_ident() and not self._in_backwards_thread():
                raise RuntimeError("backward ran in two threads at once, which gradwhy cannot follow")
            return None  # one way to call it calls another, and reentrant checkpointing nests
        self.drop_dead_steps()
        counted = not returns or any(weight and weight.may_be_trained for weight in map(self._weight_of, inputs or []))
        backward = Backward(roots, inputs, returns, counted, where or sites.here())
        if not self._postpones(backward):
            if counted:
                self._begin(backward)
            self.backward = backward  # not before: reading a loss may raise the user's own error
            self._watch(backward)
        return backward

    def _begin(self, backward: Backward) -> None:
        evidence, tracker = self.evidence, self.tracker
        traced = backward.traced = self.tracing
        if traced or tracker.sampling or self.schedule.sample_is_due(evidence.time, evidence.steps):
            tracker.read_ahead(backward.roots)
        self.readings.at_once = traced
        self.compare_weights()
        if not (samples := traced and not self._is_light_trace()):
            self.spare_sample()
            samples = self.schedule.samples(evidence.time, evidence.steps)
        if samples or self.registry.lost_held:
            self.optimizers.refresh_all()
        if samples:
            self.scan_models()
            tracker.start_sampling()
        else:
            tracker.sampling = False
        self.registry.drop_dead()
        self.check_limit()

        backward.sources = [op for root in backward.roots if traced and (op := self._source_of(root))]
        evidence.time += 1
        evidence.backwards += backward.passes
        evidence.last_backward = backward.where.site()
        if backward.sources:
            backward.loss = backward.sources[0] if len(backward.sources) == 1 else self._joint(backward.sources)
            backward.ops = ancestry([backward.loss], evidence.time)
            self.blame.examine(backward.loss, backward.ops, self._complete)
            self.registry.publish_used()
        self._prepare(backward)
        tracker.before_backward(backward.where)
        if self.is_glancing:
            self.glances.look_at_gradients([pair for pair in self.registry.weights.items() if pair[1].pending])
        for collector in self.collectors:
            collector.before_backward(backward)
        self.readings.forget_ahead()

    def _is_light_trace(self) -> bool:
        """A routine one is no reason for a sample while glances suffice, until the run has doubled in length."""
        is_recent = self.evidence.time < 2 * self.tracker.sampling_since
        is_routine = self.glances.sufficed and is_recent and self._complete and not self.schedule.thorough
        return is_routine and not any(weight.redrawn for _, weight in self.registry.weights.items())

    def spare_sample(self) -> None:
        """A routine one that is due now, if a glance has shown all that it would."""
        if self.schedule.only_routine_is_due(self.evidence.time, self.evidence.steps):
            needed = self.registry.changed or any(collector.needs_samples() for collector in self.collectors)
            self.glances.spare_sample(may_suffice=not needed)

    @property
    def is_glancing(self) -> bool:
        return not self.tracker.sampling and self.evidence.time >= self.glances.begin

    @garbage.paused
    def after_backward(self, backward: Backward, result: Any, error: BaseException | None) -> None:
        try:
            self._unwatch(backward, result, error)
        finally:
            self.backward = None
        if backward.counted:
            if error is None:
                self._after_gradients(backward, result)
            else:
                for collector in self.collectors:
                    collector.backward_failed(backward, error)
            if not backward.reached:
                self.registry.wake_all()  # it may be for a model that was taken to be finished
            self.tracker.after_backward()
            graph = self._graph_size(backward)
            self.lineage.next_backward(backward.loss.joined if backward.loss else 0)
            self.plan_trace(graph)
            self.write_if_due(now=error is not None)
        self.place_mode()

    def _graph_size(self, backward: Backward) -> tuple[int, int] | None:
        if backward.loss is None:
            return None
        ops = sum(op.graph for op in backward.ops) if self.mode.traced > schedule.HEAVY_TRACE else 0
        return ops, backward.loss.joined.bit_count()

    def _after_gradients(self, backward: Backward, result: Any) -> None:
        self._collect(backward, result)
        if self.tracker.sampling:
            self.scan_models()
            self.model_scan.note_modes()
            self.tracker.mark_newcomers()
        elif self.is_glancing:
            self.glances.look_at_gradients(backward.reached)
        for collector in self.collectors:
            collector.after_backward(backward)

    @property
    def follows_gradients(self) -> bool:
        """Whether a traced backward is to be followed op by op."""
        is_repeated = self.schedule.is_heavy and not self.schedule.was_requested
        return (self.schedule.thorough and not is_repeated) or self.tracker.newly_zero()

    def _joint(self, losses: list[Op]) -> Op:
        joint = self.lineage.new("add", sites.here(), losses)
        joint.graph, joint.total = True, sum(loss.total or 0.0 for loss in losses)
        return joint

    def compare_weights(self) -> None:
        """An update is values that differ since the last backward, whoever changed them."""
        evidence, tracker, by_hand = self.evidence, self.tracker, False
        self.blame.judge_terms()
        if tracker.compare(self._complete and self.tracing) and tracker.step_time < evidence.time:
            by_hand = not (self.active_steps or any(map(self._is_busy, evidence.optimizers)))
            if by_hand:
                self.count_update()
            tracker.note_no_gradient()
        for collector in self.collectors:
            collector.after_comparing(by_hand)

    def _is_busy(self, record: Optimizer) -> bool:
        """Weights that move between an optimizer's steps, as in SAM, are part of its update."""
        return record.steps > 0 and self.evidence.time - record.time <= max(record.longest_pause, 2)

    def write_if_due(self, now: bool = False, after_step: bool = False) -> None:
        """A run may be killed before the recorder's own thread first writes."""
        time = self.evidence.time
        is_early = time <= (1 if self.schedule.is_heavy else 64) and time.bit_count() == 1
        step_follows = not after_step and self.tracker.step_time == time - 1 and bool(self.evidence.optimizers)
        if now or (is_early and not step_follows) or not self.recorder.writing:
            self.recorder.write()

    def check_limit(self) -> None:
        limit, evidence = self.recorder.options.steps, self.evidence
        if limit is not None and not self.active_steps:
            if evidence.steps >= limit or evidence.time - self.update_time >= max(limit, PASSES_WITHOUT_UPDATE):
                self.readings.at_once = True
                self.readings.fetch()
                for collector in self.collectors:
                    collector.bring_up_to_date(final=True)
                self.recorder.reach_limit()

    # What a framework fills in

    @abstractmethod
    def _weight_of(self, tensor: Tensor) -> Weight | None: ...

    @abstractmethod
    def _source_of(self, tensor: Tensor) -> Op | None: ...

    @abstractmethod
    def _prepare(self, backward: Backward) -> None:
        """Before the tracker takes note of the gradients that a counted backward begins with."""

    @abstractmethod
    def _watch(self, backward: Backward) -> None:
        """Just before it runs."""

    @abstractmethod
    def _unwatch(self, backward: Backward, result: Any, error: BaseException | None) -> None: ...

    @abstractmethod
    def _collect(self, backward: Backward, result: Any) -> None:
        """Hand the gradients that it delivered to the tracker."""

    @abstractmethod
    def _lift_trace(self) -> None: ...

    @abstractmethod
    def place_mode(self) -> None:
        """Switch the tracing of ops on or off, to match the allowance."""

    def _postpones(self, backward: Backward) -> bool:
        return False

    def _in_backwards_thread(self) -> bool:
        """Whether this thread is one in which the framework runs the backward in progress."""
        return False

    def awaits_fast_step(self) -> bool:
        """Whether the fast path has seen a backward give its usual gradients, and no step has used them yet."""
        return False

    def step_begins(self, optimizer: AnyOptimizer, step: Step) -> None:  # noqa: B027
        """An outermost one."""

    def step_ended(self, optimizer: AnyOptimizer, step: Step) -> None:  # noqa: B027
        """That of a stock optimizer, outside any backward."""


class LoopPart:
    """A base for what works with the loop, which has the loop's books at hand."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._evidence, self._registry = loop, loop.evidence, loop.registry
        self._tracker, self._readings, self._optimizers = loop.tracker, loop.readings, loop.optimizers
