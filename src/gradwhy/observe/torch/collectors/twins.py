"""Untrained models that have the shapes of a trained one, and are run."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradwhy.evidence import Site
from gradwhy.evidence.loads import Loads, Twin
from gradwhy.observe.loop import Loop
from gradwhy.observe.registry import Weight
from gradwhy.observe.source import names, sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import measure
from gradwhy.observe.torch.collectors import origins
from gradwhy.observe.torch.collectors.origins import Origins
from gradwhy.observe.torch.models import parameters_below
from gradwhy.observe.trace import vocabulary
from gradwhy.observe.trace.dataflow import Op
from gradwhy.observe.tracker import Pair

MAX_MODELS = 64
MAX_SHAPES = 1024
MAX_WAKES = 3


@dataclass
class _Idle:
    twin: Twin
    weights: list[Weight]
    checksums: list[int | None]
    time: int = -1  # of its last run that was traced
    wakes: int = 0


class Twins:
    def __init__(self, loop: Loop, loads: Loads, known: Origins, unused_file: Callable[[], Site | None]) -> None:
        self._loop = loop
        self._loads = loads
        self._origins = known
        self._unused_file = unused_file
        self._trained: dict[int, tuple[int, list[Weight]]] = {}  # the last model that trained, by its shapes' hash
        self._settled: set[int | None] = set()  # models that are known to be no twin
        self._evaluated: set[tuple[int, ...]] = set()  # the shapes of weights in other models that were
        self._idle: dict[int | None, _Idle] = {}
        self._surveyed: object = None

    def install(self) -> None:
        guard = self._loop.guard
        guard.passing.add(self._switched)
        guard.wrap(nn.Module, "eval", self._switched)

    @property
    def _is_full(self) -> bool:
        return len(self._settled) + len(self._idle) >= MAX_MODELS

    def _switched(self, module: nn.Module) -> None:
        """Validation is seldom traced. It is, if what may be an untrained twin is about to go through it."""
        loop, tensor = self._loop, next(iter(parameters_below(module)), None)
        if tensor is None or not loop.evidence.steps or (weight := loop.registry.weights.get(tensor)) is None:
            return
        is_new = weight.record.model is None and not weight.held and origins.is_untouched(self._origins, weight)
        if is_new and not self._is_full and self._wake():
            loop.scan_models()
            self.survey()
        if (idle := self._idle.get(weight.record.model)) is None:
            self._note_evaluated(tensor)
        elif idle.wakes < MAX_WAKES:
            idle.twin.switched, idle.wakes = True, idle.wakes + 1
            self._wake()

    def _wake(self) -> bool:
        loop = self._loop
        loop.guard.do_first()
        loop.wake(CallStack(sites.here().stack))
        return loop.tracing

    def _note_evaluated(self, tensor: Tensor) -> None:
        shape = () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
        if shape not in self._evaluated and len(self._evaluated) < MAX_SHAPES:
            self._evaluated.add(shape)
            self.bring_up_to_date(final=False)

    def survey(self) -> None:
        evidence = self._loop.evidence
        state = max(evidence.models, default=0), len(evidence.models), len(evidence.optimizers)
        if self._is_full or (state == self._surveyed and evidence.models.keys() <= self._settled):
            return
        self._surveyed = state
        models: defaultdict[int, list[Pair]] = defaultdict(list)
        for tensor, weight in self._loop.registry.weights.items():
            if weight.record.model is not None and weight.record.model not in self._settled:
                models[weight.record.model].append((tensor, weight))
        shapes = {n: hash(tuple(sorted((w.record.path, w.record.shape) for _, w in models[n]))) for n in models}
        for number, pairs in models.items():
            if any(weight.record.reached for _, weight in pairs):
                self._settle(number)
                self._trained[shapes[number]] = number, _in_order(pairs)
        for number, pairs in models.items():
            trained = self._trained.get(shapes[number])
            if trained and number not in self._settled and number not in self._idle:
                self._consider(number, pairs, *trained)

    def examine(self, loss: Op, ops: list[Op]) -> None:
        """One whose output goes into a loss is a teacher or a target."""
        for idle in self._idle.values():
            idle.twin.absences += 0 <= idle.time < self._loop.evidence.time - 1
        read = self._loop.lineage.weights_in(loss.reads & ~loss.joined) if self._idle else ()
        if any(weight.record.model in self._idle for weight in read):
            layers = (op for op in ops if op.name in vocabulary.LAYERS)
            used = {parent.weight.record.model for op in layers for parent in op.parents if parent.weight}
            for number in used & self._idle.keys():
                self._settle(number)

    def _settle(self, number: int | None) -> None:
        self._settled.add(number)
        if self._idle.pop(number, None) is not None:
            self._loads.twins = [twin for twin in self._loads.twins if twin.model != number]

    def _consider(self, number: int, pairs: list[Pair], trained: int, theirs: list[Weight]) -> None:
        weights, begun = _in_order(pairs), self._loop.evidence.steps > 0
        checksums = self._checksums(weights)
        is_first_copy = not begun and checksums == self._checksums(theirs)
        if None in checksums or not (
            is_first_copy or (self._is_untrained(pairs) and not self._follows(weights, theirs))
        ):
            self._settle(number)
            return
        built = self._built(number, weights[0])
        twin = Twin(number, trained, built, late=begun and weights[0].active_time > 0)
        twin.same_line = built == self._built(trained, theirs[0])
        self._idle[number] = _Idle(twin, weights, checksums)

    def _follows(self, weights: list[Weight], theirs: list[Weight]) -> bool:
        """A copy by hand may not be traced, and a model that has barely moved still looks new."""
        at = self._loop.registry.weights.at
        pairs = ((at(one.key), at(other.key)) for one, other in zip(weights[:4], theirs, strict=False))
        return all(one is not None and other is not None and origins.are_close(one, other) for one, other in pairs)

    def _is_untrained(self, pairs: list[Pair]) -> bool:
        if any(origins.is_pretrained(t) or not origins.is_untouched(self._origins, w) for t, w in pairs):
            return False
        drawn = not self._loop.evidence.steps and any(weight in self._origins for _, weight in pairs)
        layers = [layer for layer in origins.by_layer(pairs) if layer["weight"].dim() > 1 and "bias" in layer]
        return bool(layers) and all(origins.looks_new(layer, drawn) for layer in layers)

    def _checksums(self, weights: list[Weight]) -> list[int | None]:
        tensors = (self._loop.registry.weights.at(weight.key) for weight in (*weights[:2], *weights[-2:]))
        marks = (None if tensor is None else measure.fingerprint(tensor) for tensor in tensors)
        return [None if mark is None else mark.checksum for mark in marks]

    def _built(self, number: int, weight: Weight) -> Site | None:
        """The line that gave it its name, and not the one inside a function that builds every model."""
        if (model := self._loop.evidence.models.get(number)) is None:
            return None
        lines = map(sites.resolve, reversed(weight.where.stack))
        return next((site for site in lines if names.assigned_name(site) == model.name), model.built)

    def layer_ran(self, tensor: Tensor, weight: Weight) -> None:
        evidence, number = self._loop.evidence, weight.record.model
        if not evidence.steps:
            return
        if number not in self._idle and not torch.is_grad_enabled():
            self._note_evaluated(tensor)
        elif (idle := self._idle.get(number)) is not None and idle.time != evidence.time:
            if self._has_changed(idle):
                self._settle(number)
                return
            twin, idle.time = idle.twin, evidence.time
            calls = (position for position in sites.here().stack if position[0].co_name != "forward")
            twin.ran_at = next(map(sites.resolve, calls), None)
            twin.runs, twin.step, twin.unused_file = twin.runs + 1, evidence.steps, self._unused_file()
            self._loads.twins += [twin] if twin.runs == 1 else []
            self.bring_up_to_date(final=False)

    def _has_changed(self, idle: _Idle) -> bool:
        now = self._checksums(idle.weights)
        return None not in now and now != idle.checksums

    def bring_up_to_date(self, final: bool) -> None:
        for twin in self._loads.twins:
            idle = self._idle[twin.model]
            twin.other_evaluated = any(weight.record.shape in self._evaluated for weight in idle.weights)
            if final and self._has_changed(idle):
                self._settle(twin.model)


def _in_order(pairs: list[Pair]) -> list[Weight]:
    return sorted((weight for _, weight in pairs), key=lambda weight: weight.record.path)
