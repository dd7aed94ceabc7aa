"""Drives the loop from Gluon's backward and its Trainer."""

import os
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import mxnet
from mxnet import gluon

from gradwhy.evidence import Blocker
from gradwhy.observe.collector import Backward
from gradwhy.observe.collectors.loss import LossCollector
from gradwhy.observe.gluon import arrays, measure, monitor, variables
from gradwhy.observe.gluon.arrays import Array, arrays_in
from gradwhy.observe.gluon.collectors.aliases import Aliases
from gradwhy.observe.gluon.collectors.clipping import GluonClipping
from gradwhy.observe.gluon.collectors.events import Events
from gradwhy.observe.gluon.collectors.losses import GluonCurves, LossBlocks
from gradwhy.observe.gluon.collectors.nonfinite import GluonNonFinite
from gradwhy.observe.gluon.flow import GluonFlow
from gradwhy.observe.gluon.graphs import Graphs
from gradwhy.observe.gluon.guard import Guard
from gradwhy.observe.gluon.models import GluonModelScan, parameters_below
from gradwhy.observe.gluon.store_race import StoreRace
from gradwhy.observe.gluon.tracer import NOISE, Tracer
from gradwhy.observe.gluon.trainers import TrainerView
from gradwhy.observe.gluon.variables import Variable
from gradwhy.observe.observer import BaseObserver
from gradwhy.observe.recording.recorder import Recorder
from gradwhy.observe.registry import Weight
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.trace.blame import Blame
from gradwhy.observe.trace.dataflow import Op
from gradwhy.observe.trace.gradient_flow import FAINT
from gradwhy.observe.trace.lineage import Lineage
from gradwhy.observe.weak import WeakIdMap

NO_GRAPH = ("not in a computational graph", "no inputs in computation graph that require gradients")
NO_GRADIENT = ("has not been updated by backward", "has not been initialized yet")


class Observer(BaseObserver):
    OPTIMIZER = "trainer"
    RATES_COME_LATE = True
    MAY_POSTPONE = True

    guard: Guard
    mode: Tracer

    def __init__(self, recorder: Recorder) -> None:
        sites.add_framework(os.path.dirname(mxnet.__file__))
        super().__init__(recorder, "gluon", measure)
        evidence, registry = self.evidence, self.registry
        self.guard = Guard(self._halt)
        self.graphs = Graphs(registry)
        self.model_scan = GluonModelScan(evidence, registry, self.graphs)
        self.lineage = Lineage(evidence, registry)
        self.blame = Blame(evidence, self.lineage)

        self.events = Events(registry)
        self.aliases = Aliases(self)
        loss = LossCollector(self, NO_GRAPH, lambda: None)
        self.collectors += [self.aliases, GluonNonFinite(self), loss, GluonClipping(self)]

        self.views: WeakIdMap[TrainerView] = WeakIdMap()  # by Trainer
        self.schedulers: WeakIdMap[CallStack] = WeakIdMap()
        self.stepping_trainer: TrainerView | None = None
        self.race = StoreRace(registry, self.views if self.MAY_POSTPONE else WeakIdMap())
        self.mode = self.tracer = Tracer(self, self.events, self.aliases, self.graphs, self.race)
        curves = GluonCurves(self, self.race)
        self.collectors += [curves, LossBlocks(self, curves, self.race, self.tracer.source)]
        self._lowered: list[Variable] = []  # whose fresh flags we took down, to see them rise again
        self._postponed: list[Backward] = []  # that ran during the race
        self._step_postponed = False
        self._severed: dict[Hashable, set[Weight]] = {}

    def _weights_below(self, model: gluon.Block) -> Iterable[Variable]:
        return map(variables.of_parameter, parameters_below(model))

    def _lift_trace(self) -> None:
        self.tracer.next_backward()

    def place_mode(self) -> None:
        """Its hooks ask for the allowance at every op."""

    def _abandon(self) -> None:
        self._raise_flags()
        self.stepping_trainer, self._postponed, self._step_postponed = None, [], False
        super()._abandon()

    def bring_up_to_date(self) -> None:
        self.catch_up()
        super().bring_up_to_date()

    def _close(self) -> None:
        self.catch_up()
        super()._close()

    def _halt(self, error: Exception) -> None:
        super()._halt(error)
        monitor.leave(self.tracer.hear)

    def inputs_for(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """What a traced op is to be given. Only explaining changes it."""
        return inputs

    # Backward

    def _weight_of(self, array: Array) -> Weight | None:
        return self.events.weight_of(variables.find(array))

    def _source_of(self, array: Array) -> Op | None:
        return self.tracer.source(array)

    def _postpones(self, backward: Backward) -> bool:
        if not backward.returns and self.race.refresh(passes=1):
            self._postponed.append(backward)
            return True
        if backward.counted:
            self.catch_up()
        return False

    def _watch(self, backward: Backward) -> None:
        for variable, _ in self.registry.weights.items() if not backward.returns else ():
            if variable.gradient is not None and arrays.is_fresh(variable.array):
                self._lowered.append(variable)
                variable.array._fresh_grad = False

    def _raise_flags(self) -> None:
        while self._lowered:
            self._lowered.pop().array._fresh_grad = True  # type: ignore[union-attr]

    def catch_up(self, error: BaseException | None = None) -> None:
        """Observe the postponed passes as one. Their weights, gradients and fresh flags are still as they left them."""
        passes, view = self._postponed, self.stepping_trainer if self._step_postponed else None
        self._postponed, self._step_postponed, self.race.trainers = [], False, []
        self.tracer.read_late()
        if passes:
            roots = [root for backward in (passes[-1:] if error else passes) for root in backward.roots]
            whole = Backward(roots, None, False, True, passes[-1].where, len(passes))
            self._begin(whole)
            self.after_backward(whole, None, error)
        if view is not None:
            self._begin_step(view)

    def _prepare(self, backward: Backward) -> None:
        if backward.traced:
            self._note_severed(backward)

    def _note_severed(self, backward: Backward) -> None:
        """MXNet fills the gradient behind `BlockGrad` or `argmax` with zeros. None has arrived there, for all that."""
        mask, time = backward.loss.reads & ~backward.loss.joined if backward.loss else 0, self.evidence.time
        if len(self._severed) > 64:
            self._severed.clear()
        self._severed[backward.where.path] = {
            weight
            for weight in self.lineage.weights_in(mask)
            if any(blocker.time == time and _severs(blocker) for blocker in weight.latest_blockers)
        }
        for weight in self.lineage.weights_in(backward.loss.joined if backward.loss else 0):
            variable = self.registry.weights.at(weight.key)
            if variable is not None and variable.gradient is not None and variable.array.grad is None:
                weight.block(Blocker("cut", "deepcopy", weight.where.site()), time)  # it loses its place in autograd

    def after_backward(self, backward: Backward, result: Any, error: BaseException | None) -> None:
        if any(backward is postponed for postponed in self._postponed):
            if error is not None:
                self.catch_up(error)
            return
        super().after_backward(backward, result, error)
        if backward.counted:
            self.tracer.next_backward()

    def _unwatch(self, backward: Backward, result: Any, error: BaseException | None) -> None:
        try:
            if not backward.returns:
                self._note_reached(backward)
        finally:
            self._raise_flags()
        if backward.returns and error is None:
            self.tracker.read_time = self.evidence.time
            if self.tracing:
                inputs = backward.inputs or []
                self.tracer.gradients_returned(backward.roots, inputs, arrays_in(result), backward.keeps_graph)

    def _note_reached(self, backward: Backward) -> None:
        severed = self._severed.get(backward.where.path, set())
        for variable, weight in self.registry.weights.items():
            if variable.gradient is not None and arrays.is_fresh(variable.array):
                if (
                    weight in severed
                    and self.tracker.sampling
                    and (measure.largest(variable.gradient) or 0) > _noise(weight, backward)
                ):
                    severed.remove(weight)
                if weight in severed:
                    variable.stale = False
                    self.tracker.pass_over(weight)
                else:
                    variable.stale, variable.gradient.version = False, variable.gradient.version + 1

    def _collect(self, backward: Backward, result: Any) -> None:
        if backward.returns:
            found = zip(map(variables.find, backward.inputs or []), arrays_in(result), strict=False)
            triples = [(v, weight, gradient) for v, gradient in found if (weight := self.events.weight_of(v))]
            backward.reached = self.tracker.deliver(triples, direct=True)
        else:
            backward.reached = self.tracker.collect()
        if backward.sources and self.follows_gradients:
            backward.flow = GluonFlow(backward.sources, self.lineage, self.tracer)
            backward.flow.explain(self.evidence, {weight for _, weight in backward.reached})
        if self.tracker.sampling:
            self.tracer.probing = any(_needs_probes(weight) for _, weight in backward.reached)

    # Steps

    def view_of(self, trainer: gluon.Trainer, where: CallStack | None = None) -> TrainerView:
        view = self.views.get(trainer)
        if view is None:
            self.scan_models()  # so that weights are listed in the order of the model, not by name
            view = self.views[trainer] = TrainerView(trainer)
            if where is not None:
                self.optimizers.adopt(view, where)
            state, scheduler = self.optimizers.state_of(view), view.algorithm.lr_scheduler
            self.optimizers.note_rate_setter(state, self.schedulers.get(scheduler), scheduled=scheduler is not None)
        return view

    def rate_set(self, trainer: gluon.Trainer, *_: object, **__: object) -> None:
        self.optimizers.note_rate_setter(self.optimizers.state_of(self.view_of(trainer)), sites.here(), scheduled=False)

    def before_step(self, trainer: gluon.Trainer, *_: object, **__: object) -> TrainerView | None:
        if self.stepping_trainer is not None:
            return None
        view = self.view_of(trainer)
        if view in self.race.trainers:
            self.stepping_trainer, self._step_postponed = view, True
        else:
            self.catch_up()
            self._begin_step(view)
        return view

    def _begin_step(self, view: TrainerView) -> None:
        if self.tracker.sampling:
            view.regroup()
            self._note_given(view)
        self.stepping.before_step(view, (), {})
        self.stepping_trainer = view

    def _note_given(self, view: TrainerView) -> None:
        """Gradients that the user's code has put in, as after `autograd.grad`."""
        for variable, weight in self.optimizers.pairs(view, self.optimizers.state_of(view)):
            if variable.stale and variable.gradient is not None and arrays.is_fresh(variable.array):
                weight.external = bool(measure.largest(variable.gradient))
                variable.stale = not weight.external

    def after_step(self, view: TrainerView, _: object, error: BaseException | None) -> None:
        self.catch_up()
        self.stepping_trainer = None
        pairs = self.active_steps[-1].pairs
        if error is None:
            view.note_rates()
            self.stepping.after_step(view)
            for variable, weight in pairs:
                variable.stale = not weight.external
            return
        self.active_steps.pop()
        if any(words in str(error) for words in NO_GRADIENT):
            self.count_update(-1)
            self.model_scan.refresh()
            for _, weight in pairs:
                weight.record.demanded = bool(weight.record.no_gradient.count)
            self.recorder.write()


def _severs(blocker: Blocker) -> bool:
    return blocker.kind in ("cut", "discrete", "disabled") or blocker.op == "log_softmax"


def _noise(weight: Weight, backward: Backward) -> float:
    samples = sum(map(arrays.size, backward.roots))
    return NOISE * samples if any(blocker.op == "log_softmax" for blocker in weight.latest_blockers) else 0.0


def _needs_probes(weight: Weight) -> bool:
    record = weight.record
    faint = len(record.shape) > 1 and record.relative_gradient < FAINT
    return bool(record.zero.count or record.overflow.count or faint)
