"""Splits the user's own backward, by giving every use of a weight a probe of its own. Nothing is run twice."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from mxnet import autograd

from gradwhy.launch.options import Options
from gradwhy.observe.collector import Backward
from gradwhy.observe.explain import shares
from gradwhy.observe.gluon import arrays, measure, variables
from gradwhy.observe.gluon.arrays import Array
from gradwhy.observe.gluon.gradient_shares import GradientShares
from gradwhy.observe.gluon.observer import Observer
from gradwhy.observe.gluon.shares import Probe, Shares
from gradwhy.observe.gluon.tracer import BACKWARD_OUTPUT
from gradwhy.observe.gluon.trainers import TrainerView
from gradwhy.observe.recording.recorder import Recorder

MAX_OPS = 1_000_000


class Explainer(shares.Explainer):
    shares: GradientShares

    def __init__(self, keep: tuple[str, ...], join: Callable[[Observer], None]) -> None:
        super().__init__(GradientShares(keep))
        self._join = join
        self._observer = _Splitter(self)

    def start(self) -> None:
        self._join(self._observer)
        self._observer.plan_trace()

    def stop(self) -> None:
        self._observer.stop()
        self._observer.made.clear()


class _Splitter(Observer):
    """An observer that traces every step, for its dataflow and its names."""

    MAY_POSTPONE = False  # it has to read the gradients of every backward

    def __init__(self, explainer: Explainer) -> None:
        super().__init__(Recorder(Options()))
        self._explainer = explainer
        self.made: list[Probe] = []
        self._inner: dict[tuple[str, int], list[Any]] = {}
        self._wanted: set[tuple[str, int]] = set()
        self._shares: Shares | None = None
        self.tracer.on_backward_output = self._keep_inner

    def plan_trace(self, graph: tuple[int, int] | None = None) -> None:
        self.tracer.allowance, self.tracer.probing = MAX_OPS if self.guard.open else 0, False

    def _halt(self, error: Exception) -> None:
        self._explainer.explanation.note_failure(error)
        super()._halt(error)

    def inputs_for(self, inputs: Sequence[Array]) -> Sequence[Array]:
        given = list(inputs)
        for index, array in enumerate(inputs if autograd.is_recording() else ()):
            variable = variables.find(array)
            weight = self.events.weight_of(variable)
            if variable and weight and variable.gradient and variable.gradient.array.stype == "default":
                if arrays.can_probe(array) and not (weight.record.input_like or weight.rewrapped):
                    given[index], zero = arrays.probe(array)
                    variables.stand_in(given[index], variable)
                    # An op of its own between the weight and its readers says which of them belong to this use.
                    use = self.tracer.passed_on(given[index], self.lineage.leaf(variable, weight))
                    self.made.append(Probe(weight, use, zero))
        return given

    def _begin(self, backward: Backward) -> None:
        self._explainer.before_backward()
        self._shares, backward.counted = None, self.guard.open  # that may have been the end of explaining
        if backward.counted:
            super()._begin(backward)
        if backward.counted and not backward.returns:
            self._explainer.shares.before_backward(self._named(), backward.where)
            self._shares = Shares(backward, self.made, self.tracer.details)
            self._inner, self._wanted = {}, self._shares.inner_outputs()

    def _keep_inner(self, name: str, array: Array) -> None:
        match = BACKWARD_OUTPUT.fullmatch(name)
        if match and match[2].isdigit() and (key := (match[1], int(match[2]))) in self._wanted:
            self._inner.setdefault(key, []).append(measure.values_of(array))

    def _named(self) -> dict[str, variables.Variable]:
        self.scan_models()
        pairs = [pair for pair in self.registry.weights.items() if pair[1].listed and not pair[1].passing]
        models = {weight.record.model for _, weight in pairs if weight.record.reaches_loss or weight.record.reached}
        pairs = [(v, weight) for v, weight in pairs if weight.record.model in models and v.array is not None]
        return {self.evidence.name_of(weight.record): variable for variable, weight in pairs}

    def _after_gradients(self, backward: Backward, result: Any) -> None:
        super()._after_gradients(backward, result)
        if self._shares is not None and backward.reached:  # not so on a second context
            named = self._named()
            pairs = {pair[0]: pair for pair in backward.reached}
            reached = {name: pairs[variable] for name, variable in named.items() if variable in pairs}
            self._explainer.shares.after_backward(named, reached, self._shares, self._inner, backward.where)
            used = self._shares.uses
            self.made = [probe for probe in self.made if probe.use not in used and probe.use in self.tracer.details]
            self._shares, self._inner = None, {}
            self._explainer.after_backward()

    def before_step(self, trainer: Any, *args: Any, **kwargs: Any) -> TrainerView | None:
        view = super().before_step(trainer)
        if view is not None:
            size = args[0] if args else kwargs.get("batch_size", math.nan)
            self._explainer.shares.stepping([v for group in view.param_groups for v in group["params"]], size)
        return view
