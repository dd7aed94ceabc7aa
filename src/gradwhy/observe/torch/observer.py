"""Drives the loop from torch's backward, and places the mode that traces its ops."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradwhy.evidence import Site
from gradwhy.observe.collector import Backward, Step
from gradwhy.observe.collectors.constant_terms import ConstantTerms
from gradwhy.observe.collectors.forwards import Forwards
from gradwhy.observe.collectors.loss import LossCollector
from gradwhy.observe.observer import BaseObserver
from gradwhy.observe.recording.recorder import Recorder
from gradwhy.observe.registry import Weight
from gradwhy.observe.source import sites
from gradwhy.observe.torch import device_batch, measure, private
from gradwhy.observe.torch.collectors.aliases import Aliases
from gradwhy.observe.torch.collectors.batches import BatchesCollector
from gradwhy.observe.torch.collectors.casts import CastsCollector
from gradwhy.observe.torch.collectors.clipping import TorchClipping
from gradwhy.observe.torch.collectors.curves import TorchCurves
from gradwhy.observe.torch.collectors.events import Events
from gradwhy.observe.torch.collectors.loads import LoadsCollector
from gradwhy.observe.torch.collectors.maskings import MaskingsCollector
from gradwhy.observe.torch.collectors.modes import ModesCollector
from gradwhy.observe.torch.collectors.nonfinite import TorchNonFinite
from gradwhy.observe.torch.collectors.objectives import TorchObjectives
from gradwhy.observe.torch.collectors.out_of_memory import OutOfMemory
from gradwhy.observe.torch.collectors.replicas import Replicas
from gradwhy.observe.torch.collectors.scalers import ScalerCollector
from gradwhy.observe.torch.collectors.schedules import SchedulesCollector
from gradwhy.observe.torch.collectors.structure import StructureCollector
from gradwhy.observe.torch.collectors.validation import TorchValidation
from gradwhy.observe.torch.fast_path import FastPath
from gradwhy.observe.torch.graph import BackwardTrace
from gradwhy.observe.torch.guard import Guard
from gradwhy.observe.torch.lineage import TorchLineage
from gradwhy.observe.torch.mode import TraceMode, hide
from gradwhy.observe.torch.models import TorchModelScan, parameters_below
from gradwhy.observe.torch.skims import Skims
from gradwhy.observe.torch.tracer import Tracer
from gradwhy.observe.torch.turns import FILLED
from gradwhy.observe.torch.wrappers.arrivals import Arrivals
from gradwhy.observe.torch.wrappers.deepspeed import DeepSpeed
from gradwhy.observe.torch.wrappers.fsdp import Fsdp
from gradwhy.observe.torch.wrappers.masters import Masters
from gradwhy.observe.trace.blame import Blame
from gradwhy.observe.trace.dataflow import Op

NO_GRAPH = ("does not require grad and does not have a grad_fn",)


class Observer(BaseObserver):
    guard: Guard
    lineage: TorchLineage
    mode: TraceMode

    def __init__(self, recorder: Recorder) -> None:
        sites.add_framework(os.path.dirname(torch.__file__))
        super().__init__(recorder, "torch", measure, device_batch)
        evidence, registry = self.evidence, self.registry
        self.guard = Guard(self._halt)
        self.model_scan = TorchModelScan(evidence, registry)
        self.lineage = TorchLineage(evidence, registry)
        self.blame = Blame(evidence, self.lineage)

        self.events = Events(evidence, registry)
        self.aliases = Aliases(self)
        non_finite, curves = TorchNonFinite(self), TorchCurves(self)
        replicas, scalers = Replicas(self), ScalerCollector(self)
        self.curves, self.scalers = curves, scalers
        memory, loss = OutOfMemory(self, self.lineage), LossCollector(self, NO_GRAPH, self._disabled_at)
        self.collectors += [self.aliases, replicas, scalers, non_finite, memory, loss, TorchClipping(self)]

        self.tracer = Tracer(self, self.lineage, self.events, self.aliases, replicas)
        hooks = self.tracer.hooks
        validation = TorchValidation(self, curves, lambda: self.mode.compiled_depth)
        self.collectors += [curves, TorchObjectives(self, curves, hooks), validation]
        self.collectors += [ConstantTerms(self), Forwards(self, torch.nn.Module), StructureCollector(self, hooks)]
        self.collectors += [LoadsCollector(self, hooks), ModesCollector(self, hooks), SchedulesCollector(self)]
        self.collectors += [BatchesCollector(self, hooks), CastsCollector(self), MaskingsCollector(self, hooks)]
        self.mode = TraceMode(self.guard, self.tracer, self._halt_trace)
        self.mode.on_error = memory.note
        self.skims = Skims(self, self.mode)
        self.fast_path = FastPath(self, non_finite, curves, self.skims)
        self.collectors += [self.skims, self.fast_path]
        self._arrivals, self._masters = Arrivals(self), Masters(self)
        self._fsdp, self._deepspeed = Fsdp(self, self._arrivals), DeepSpeed(self, scalers, curves)
        self._trace: BackwardTrace | None = None  # of the backward in progress

    def install(self) -> None:
        self._fsdp.install()
        self._deepspeed.install()
        hide(self.mode, self.guard, self.place_mode)

    def _weights_below(self, model: torch.nn.Module) -> Iterable[Tensor]:
        return parameters_below(model)

    def _lift_trace(self) -> None:
        self.mode.place(False)

    def end_trace(self) -> None:
        self.skims.release()
        super().end_trace()

    def _abandon(self) -> None:
        self._remove_hooks()
        super()._abandon()

    def _disabled_at(self) -> Site | None:
        return None if torch.is_grad_enabled() else self.events.disabled_at()

    def awaits_fast_step(self) -> bool:
        return self.fast_path.turns.phase == FILLED

    def place_mode(self) -> None:
        if self.mode.compiled_depth:
            self.recorder.blind("code under torch.compile")
        if self.mode.missed_transform:
            self.recorder.blind("code under a transform of torch.func")
        # The engine restores the stack when it is done.
        if ((is_wanted := self.mode.is_wanted) or self.mode.placed) and not private.in_autograd_engine():
            opaque = any(step.opaque for step in self.active_steps)
            self.mode.place(is_wanted and not (self.backward or self.mode.compiled_depth or opaque))

    def before_step(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._deepspeed.takes_step():
            self._masters.before_step(optimizer)
            self.stepping.before_step(optimizer, args, kwargs)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._deepspeed.is_stepping:
            self.stepping.after_step(optimizer)

    def step_ended(self, optimizer: torch.optim.Optimizer, step: Step) -> None:
        if step.opaque and self.optimizers.steps_alone(step.state):
            self.end_routine_trace()
        self.fast_path.consider(optimizer, step)

    def step_begins(self, optimizer: torch.optim.Optimizer, step: Step) -> None:
        self.fast_path.step_begins(optimizer, step)

    def alias_taken(self, tensor: Tensor, alias: Tensor) -> None:
        where = sites.here()
        self.aliases.taken(tensor, alias, where)
        self.wake(where)

    # Backward

    def _in_backwards_thread(self) -> bool:
        return private.in_autograd_engine()

    def _weight_of(self, tensor: Tensor) -> Weight | None:
        return self.registry.weights.get(tensor)

    def _source_of(self, tensor: Tensor) -> Op | None:
        return self.lineage.source(tensor)

    def _prepare(self, backward: Backward) -> None:
        if self.tracker.sampling:
            self._masters.before_backward()
        if backward.traced and self.follows_gradients:
            self._trace = backward.flow = BackwardTrace(backward.roots, self.lineage, self.guard)

    def _watch(self, backward: Backward) -> None:
        if not backward.returns:
            self._arrivals.before_backward(backward.roots, self._masters.to_hook())
        self.place_mode()

    def _remove_hooks(self) -> None:
        self._arrivals.remove_hooks()
        if self._trace is not None:
            self._trace.remove_hooks()
            self._trace = None

    def _unwatch(self, backward: Backward, result: Any, error: BaseException | None) -> None:
        self._remove_hooks()
        if backward.returns and error is None and self.tracing:
            self.tracer.gradients_returned(backward.roots, backward.inputs or [], _values(result))

    def _collect(self, backward: Backward, result: Any) -> None:
        tracker, find = self.tracker, self._weight_of
        if backward.returns:
            found = zip(backward.inputs or [], _values(result), strict=False)
            triples = [(tensor, find(tensor), gradient) for tensor, gradient in found if gradient is not None]
            backward.reached += tracker.deliver([(t, w, g) for t, w, g in triples if w is not None], direct=True)
        else:
            backward.reached += [*tracker.collect(), *self._arrivals.collect()]
        if backward.flow is not None:
            wanted = None if backward.inputs is None else {w for tensor in backward.inputs if (w := find(tensor))}
            backward.flow.explain(self.evidence, wanted)


def _values(result: Any) -> list[Any]:
    return list(result.values() if isinstance(result, dict) else result)
