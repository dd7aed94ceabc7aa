"""Drives the clock from torch's backward, and places the mode that traces its ops."""

import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradwhy.observe import sites
from gradwhy.observe.common.blame import Blame
from gradwhy.observe.common.clock import Clock, Pass
from gradwhy.observe.common.stepping import Step
from gradwhy.observe.recorder import Recorder
from gradwhy.observe.sites import Where
from gradwhy.observe.torch import memory, private, probes, remote
from gradwhy.observe.torch.aliases import Aliases
from gradwhy.observe.torch.cruise import Cruise
from gradwhy.observe.torch.events import Events, parameters_below
from gradwhy.observe.torch.graph import BackwardTrace
from gradwhy.observe.torch.guard import Guard
from gradwhy.observe.torch.lineage import TorchLineage, nodes_below
from gradwhy.observe.torch.mode import TraceMode, hide
from gradwhy.observe.torch.nonfinite import TorchNonFinite
from gradwhy.observe.torch.replicas import Replicas
from gradwhy.observe.torch.survey import TorchSurvey
from gradwhy.observe.torch.tracer import Tracer

NO_GRAPH = "does not require grad and does not have a grad_fn"


@dataclass
class Backward(Pass):
    thread: int = field(default_factory=threading.get_ident)
    trace: BackwardTrace | None = None


class Observer(Clock):
    guard: Guard
    lineage: TorchLineage
    aliases: Aliases
    non_finite: TorchNonFinite
    mode: TraceMode
    backward: Backward | None

    def __init__(self, recorder: Recorder) -> None:
        sites.add_framework(os.path.dirname(torch.__file__))
        super().__init__(recorder, "torch", probes, remote)
        evidence, registry = self.evidence, self.registry
        self.guard = Guard(self._halt)
        self.survey = TorchSurvey(evidence, registry)
        self.events = Events(evidence, registry)
        self.aliases = Aliases(evidence, registry)
        self.lineage = TorchLineage(evidence, registry)
        self.replicas = Replicas(evidence, registry, self.lineage, self.readings)
        self.tracer = Tracer(self)
        self.blame = Blame(evidence, self.lineage)
        self.non_finite = TorchNonFinite(evidence, self.readings)
        self.mode = TraceMode(self.guard, self.tracer, self._halt_trace)
        self.mode.on_error = self._note_memory
        self.cruise = Cruise(self)

    def start(self) -> None:
        said_when_needed = {private.EXPLAIN, private.COMPILE}
        for ability in private.LOST.keys() - said_when_needed:
            self.recorder.announce(private.loss_of(ability))
        if private.OBSERVE in private.LOST:
            self._halt(RuntimeError(private.loss_of(private.OBSERVE)))
        if private.TRACE in private.LOST:
            self._can_trace = False
            self.recorder.blind("any op, as this version of torch cannot be traced")
        super().start()

    def hide_mode(self) -> None:
        hide(self.mode, self.guard, self.place_mode)

    def _weights_below(self, model: torch.nn.Module) -> Iterable[Tensor]:
        return parameters_below(model)

    def _lift_trace(self) -> None:
        self.mode.place(False)

    def _close(self) -> None:
        super()._close()
        self.replicas.digest(final=True)

    def _abandon(self) -> None:
        if self.backward is not None and self.backward.trace is not None:
            self.backward.trace.remove_hooks()
        super()._abandon()

    def place_mode(self) -> None:
        if self.mode.compiled_depth:
            self.recorder.blind("code under torch.compile")
        # The engine restores the stack when it is done.
        if (self.tracing or self.mode.placed) and not private.in_autograd_engine():
            opaque = any(step.opaque for step in self.stepping.active)
            self.mode.place(self.tracing and not (self.backward or self.mode.compiled_depth or opaque))

    def optimizer_built(self) -> None:
        self.replicas.identify()
        super().optimizer_built()

    def step_ended(self, optimizer: torch.optim.Optimizer, step: Step) -> None:
        if self.optimizers.steps_alone(step.stepper):
            self.end_routine_trace()
        self.cruise.consider(optimizer, step)

    def alias_taken(self, tensor: Tensor, alias: Tensor) -> None:
        where = sites.here()
        self.aliases.taken(tensor, alias, where)
        self.wake(where)

    # Backward

    def before_backward(
        self, roots: list[Tensor], inputs: list[Tensor] | None, returns: bool, where: Where | None = None
    ) -> Backward | None:
        if self.backward is not None:
            if self.backward.thread != threading.get_ident() and not private.in_autograd_engine():
                raise RuntimeError("backward ran in two threads at once, which gradwhy cannot follow")
            return None  # `Tensor.backward` calls `autograd.backward`, and reentrant checkpointing nests
        self.stepping.drop_dead()
        weights = [self.registry.weights.get(tensor) for tensor in inputs or []]
        ticks = not returns or any(weight and weight.may_be_trained for weight in weights)
        backward = self.backward = Backward(roots, inputs, returns, ticks, where or sites.here())
        self.cruise.where = backward.where if inputs is None else None
        self.place_mode()
        if ticks:
            self._tick(backward)
        return backward

    def _tick(self, backward: Backward) -> None:
        traced = self._open_tick(backward)
        if self.pulse.looking:
            self.replicas.identify()
        self.replicas.before_backward(backward.where, traced)
        self._count_tick(
            backward, [source for root in backward.roots if traced and (source := self.lineage.source(root))]
        )
        backward.traced = traced
        if traced and (self.schedule.thorough or self.pulse.newly_zero()):
            backward.trace = BackwardTrace(backward.roots, self.lineage, self.registry, self.guard)
        self.non_finite.before_backward(backward.roots, backward.loss, backward.where, self.pulse.looking)
        self._note_loss(backward)
        self.pulse.before_backward(backward.where, self.non_finite.ongoing)
        self.readings.forget_ahead()

    def after_backward(self, backward: Backward, result: Any, error: BaseException | None) -> None:
        self.backward = None
        if backward.trace is not None:
            backward.trace.remove_hooks()
        if backward.returns and error is None and self.tracing:
            self.tracer.gradients_returned(backward.roots, backward.inputs or [], _values(result))
        if backward.ticks:
            if error is None:
                self._count_gradients(backward, result)
            elif NO_GRAPH in str(error):
                self._note_graphless(backward, None if torch.is_grad_enabled() else self.events.disabled_at())
            else:
                self._note_memory(error)
            self._close_tick(backward, error is not None)
        self.place_mode()

    def _count_gradients(self, backward: Backward, result: Any) -> None:
        pulse, find = self.pulse, self.registry.weights.get
        self.evidence.out_of_memory = []  # as after a search for the largest batch
        if backward.returns:
            found = zip(backward.inputs or [], _values(result), strict=False)
            triples = [(tensor, find(tensor), gradient) for tensor, gradient in found if gradient is not None]
            backward.reached += pulse.deliver([(t, w, g) for t, w, g in triples if w is not None], direct=True)
        else:
            backward.reached += pulse.collect()
        if backward.trace is not None:
            wanted = None if backward.inputs is None else {w for tensor in backward.inputs if (w := find(tensor))}
            backward.trace.explain(self.evidence, wanted)
        if backward.loss is not None and self.evidence.ranks > 1:
            self.blame.note_bypassed(backward.loss, thorough=backward.trace is not None)
        if pulse.looking:
            self._look_after_backward()
        roots, reached = backward.roots, backward.reached
        pulse.surprised |= self.non_finite.after_backward(roots, reached, backward.trace, backward.where, pulse.looking)

    def _note_memory(self, error: BaseException) -> None:
        if self.tracing and memory.is_exhausted(error) and private.EXPLAIN not in private.LOST:
            nodes = nodes_below([probes.node_of(tensor) for tensor, _ in self.lineage.values.items()])
            self.evidence.out_of_memory = memory.holders(nodes, self.lineage.site_of_node)
            self.recorder.write()


def _values(result: Any) -> list[Any]:
    return list(result.values() if isinstance(result, dict) else result)
