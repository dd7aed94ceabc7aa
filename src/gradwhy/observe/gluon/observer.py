"""Drives the clock from Gluon's backward and its Trainer."""

import os
import threading
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mxnet
from mxnet import gluon

from gradwhy.evidence import Blocker
from gradwhy.observe import sites
from gradwhy.observe.common.blame import Blame
from gradwhy.observe.common.clock import Clock, Pass
from gradwhy.observe.common.dataflow import Op
from gradwhy.observe.common.gradient_flow import FAINT
from gradwhy.observe.common.lineage import Lineage
from gradwhy.observe.common.registry import Weight
from gradwhy.observe.gluon import arrays, monitor, probes, variables
from gradwhy.observe.gluon.aliases import Aliases
from gradwhy.observe.gluon.arrays import Array
from gradwhy.observe.gluon.events import Events
from gradwhy.observe.gluon.flow import GluonFlow
from gradwhy.observe.gluon.graphs import Graphs
from gradwhy.observe.gluon.guard import Guard
from gradwhy.observe.gluon.nonfinite import GluonNonFinite
from gradwhy.observe.gluon.survey import GluonSurvey, parameters_below
from gradwhy.observe.gluon.tracer import NOISE, Tracer, arrays_in
from gradwhy.observe.gluon.trainers import TrainerView
from gradwhy.observe.gluon.variables import Variable
from gradwhy.observe.recorder import Recorder
from gradwhy.observe.sites import Where
from gradwhy.observe.weak import WeakIdMap

NO_GRAPH = ("not in a computational graph", "no inputs in computation graph that require gradients")
NO_GRADIENT = ("has not been updated by backward", "has not been initialized yet")


@dataclass
class Backward(Pass):
    sources: list[Op] = field(default_factory=list)
    keeps_graph: bool = False
    lowered: list[Variable] = field(default_factory=list)  # whose fresh flags we took down, to see them rise again
    thread: int = field(default_factory=threading.get_ident)


class Observer(Clock):
    OPTIMIZER = "trainer"

    guard: Guard
    aliases: Aliases
    non_finite: GluonNonFinite
    mode: Tracer
    backward: Backward | None

    def __init__(self, recorder: Recorder) -> None:
        sites.add_framework(os.path.dirname(mxnet.__file__))
        super().__init__(recorder, "gluon", probes, rates_come_late=True)
        evidence, registry = self.evidence, self.registry
        self.guard = Guard(self._halt)
        self.events = events = Events(evidence, registry)
        self.graphs = Graphs(registry)
        self.survey = GluonSurvey(evidence, registry, self.graphs, lambda: events.predicting)
        self.aliases = Aliases(evidence, registry)
        self.lineage = Lineage(evidence, registry)
        self.blame = Blame(evidence, self.lineage)
        self.non_finite = GluonNonFinite(evidence)
        self.mode = self.tracer = Tracer(self)
        self.views: WeakIdMap[TrainerView] = WeakIdMap()  # by Trainer
        self.schedulers: WeakIdMap[Where] = WeakIdMap()
        self.stepper: TrainerView | None = None
        self._severed: dict[Hashable, set[Weight]] = {}

    def _weights_below(self, model: gluon.Block) -> Iterable[Variable]:
        return map(variables.of_parameter, parameters_below(model))

    def _lift_trace(self) -> None:
        self.tracer.next_backward()

    def _abandon(self) -> None:
        if self.backward is not None:
            _raise_flags(self.backward)
        self.stepper = None
        super()._abandon()

    def _halt(self, error: Exception) -> None:
        super()._halt(error)
        monitor.leave(self.tracer.hear)

    def inputs_for(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """What a traced op is to be given. Only explaining changes it."""
        return inputs

    # Backward

    def before_backward(self, roots: list[Array], inputs: list[Array] | None, keeps_graph: bool) -> Backward | None:
        if self.backward is not None:
            if self.backward.thread != threading.get_ident():
                raise RuntimeError("backward ran in two threads at once, which gradwhy cannot follow")
            return None
        weights = [self.events.weight_of(variables.find(array)) for array in inputs or []]
        ticks = inputs is None or any(weight and weight.may_be_trained for weight in weights)
        backward = Backward(roots, inputs, inputs is not None, ticks, sites.here(), keeps_graph=keeps_graph)
        if ticks:
            self._tick(backward)
        self.backward = backward  # not before: reading a loss may raise the user's own error
        for variable, _ in self.registry.weights.items() if inputs is None else ():
            if variable.gradient is not None and arrays.is_fresh(variable.array):
                backward.lowered.append(variable)
                variable.array._fresh_grad = False
        return backward

    def _tick(self, backward: Backward) -> None:
        backward.traced = self._open_tick(backward)
        backward.sources = [op for root in backward.roots if backward.traced and (op := self.tracer.source(root))]
        self._count_tick(backward, backward.sources)
        if backward.traced:
            self._note_severed(backward)
        self.non_finite.before_backward(backward, self.pulse.looking)
        self._note_loss(backward)
        self.pulse.before_backward(backward.where, self.non_finite.ongoing)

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
        try:
            if not backward.returns:
                self._note_reached(backward)
        finally:
            _raise_flags(backward)
            self.backward = None
        if backward.returns and error is None:
            self.pulse.read_time = self.evidence.time
            if self.tracing:
                self.tracer.gradients_returned(
                    backward.roots, backward.inputs or [], arrays_in(result), backward.keeps_graph
                )
        if backward.ticks:
            if error is None:
                self._count_gradients(backward, arrays_in(result))
            elif any(words in str(error) for words in NO_GRAPH):
                self._note_graphless(backward, None)
            self._close_tick(backward, error is not None)
            self.tracer.next_backward()

    def _note_reached(self, backward: Backward) -> None:
        severed = self._severed.get(backward.where.path, set())
        for variable, weight in self.registry.weights.items():
            if variable.gradient is not None and arrays.is_fresh(variable.array):
                if (
                    weight in severed
                    and self.pulse.looking
                    and (probes.largest(variable.gradient) or 0) > _noise(weight, backward)
                ):
                    severed.remove(weight)
                if weight in severed:
                    variable.stale = False
                    self.pulse.pass_over(weight)
                else:
                    variable.stale, variable.gradient.version = False, variable.gradient.version + 1

    def _count_gradients(self, backward: Backward, results: list[Array]) -> None:
        pulse, flow = self.pulse, None
        if backward.returns:
            found = zip(map(variables.find, backward.inputs or []), results, strict=False)
            triples = [(v, weight, gradient) for v, gradient in found if (weight := self.events.weight_of(v))]
            backward.reached = pulse.deliver(triples, direct=True)
        else:
            backward.reached = pulse.collect()
        if backward.sources and (self.schedule.thorough or pulse.newly_zero()):
            flow = GluonFlow(backward.sources, self.lineage, self.tracer)
            flow.explain(self.evidence, {weight for _, weight in backward.reached})
        if pulse.looking:
            self._look_after_backward()
            self.tracer.probing = any(_needs_probes(weight) for _, weight in backward.reached)
        pulse.surprised |= self.non_finite.after_backward(backward, flow, pulse.looking)

    # Steps

    def view_of(self, trainer: gluon.Trainer, where: Where | None = None) -> TrainerView:
        view = self.views.get(trainer)
        if view is None:
            self.refresh_survey()  # so that weights are listed in the order of the model, not by name
            view = self.views[trainer] = TrainerView(trainer)
            if where is not None:
                self.optimizers.adopt(view, where)
            record, scheduler = self.optimizers.stepper(view).record, view.algorithm.lr_scheduler
            record.scheduled = scheduler is not None
            built = self.schedulers.get(scheduler)
            record.rate_site = built.site() if built else None
        return view

    def rate_set(self, trainer: gluon.Trainer, *_: object, **__: object) -> None:
        self.optimizers.stepper(self.view_of(trainer)).record.rate_site = sites.here().site()

    def before_step(self, trainer: gluon.Trainer, *_: object, **__: object) -> TrainerView | None:
        if self.stepper is not None:
            return None
        view = self.view_of(trainer)
        if self.pulse.looking:
            view.regroup()
            self._note_given(view)
        self.stepping.before_step(view, (), {})
        self.stepper = view
        return view

    def _note_given(self, view: TrainerView) -> None:
        """Gradients that the user's code has put in, as after `autograd.grad`."""
        for variable, weight in self.optimizers.pairs(view, self.optimizers.stepper(view)):
            if variable.stale and variable.gradient is not None and arrays.is_fresh(variable.array):
                weight.external = bool(probes.largest(variable.gradient))
                variable.stale = not weight.external

    def after_step(self, view: TrainerView, _: object, error: BaseException | None) -> None:
        self.stepper = None
        pairs = self.stepping.active[-1].pairs
        if error is None:
            view.note_rates()
            self.stepping.after_step(view)
            for variable, weight in pairs:
                variable.stale = not weight.external
            return
        self.stepping.active.pop()
        if any(words in str(error) for words in NO_GRADIENT):
            self.evidence.steps -= 1
            self.survey.refresh()
            for _, weight in pairs:
                weight.record.demanded = bool(weight.record.dry.count)
            self.recorder.write()


def _severs(blocker: Blocker) -> bool:
    return blocker.kind in ("cut", "discrete", "disabled") or blocker.op == "log_softmax"


def _noise(weight: Weight, backward: Backward) -> float:
    samples = sum(map(arrays.size, backward.roots))
    return NOISE * samples if any(blocker.op == "log_softmax" for blocker in weight.latest_blockers) else 0.0


def _raise_flags(backward: Backward) -> None:
    while backward.lowered:
        backward.lowered.pop().array._fresh_grad = True  # type: ignore[union-attr]


def _needs_probes(weight: Weight) -> bool:
    record = weight.record
    faint = len(record.shape) > 1 and record.relative_gradient < FAINT
    return bool(record.zero.count or record.overflow.count or faint)
