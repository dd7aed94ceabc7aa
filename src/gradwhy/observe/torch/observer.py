"""The clock. Each backward pass is a tick, and drives the pulse and the trace."""

import os
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradwhy.evidence import GraphlessLoss, Optimizer
from gradwhy.observe import schedule, sites, tracebacks
from gradwhy.observe.recorder import Recorder
from gradwhy.observe.sites import Where
from gradwhy.observe.torch import memory, private, probes
from gradwhy.observe.torch.aliases import Aliases
from gradwhy.observe.torch.blame import Blame
from gradwhy.observe.torch.chronicle import Chronicle
from gradwhy.observe.torch.dataflow import Op
from gradwhy.observe.torch.events import Events, parameters_below
from gradwhy.observe.torch.graph import BackwardTrace
from gradwhy.observe.torch.guard import Guard
from gradwhy.observe.torch.lineage import Lineage, nodes_below
from gradwhy.observe.torch.mode import TraceMode
from gradwhy.observe.torch.nonfinite import NonFinite
from gradwhy.observe.torch.optimizers import Optimizers
from gradwhy.observe.torch.pulse import Pair, Pulse
from gradwhy.observe.torch.registry import Registry
from gradwhy.observe.torch.replicas import Replicas
from gradwhy.observe.torch.stepping import Stepping
from gradwhy.observe.torch.survey import Survey
from gradwhy.observe.torch.tracer import Tracer

WAKES_PER_LINE = 4
PASSES_WITHOUT_UPDATE = 256  # `--steps` gives up after this many
NO_GRAPH = "does not require grad and does not have a grad_fn"


@dataclass
class Backward:
    roots: list[Tensor]
    inputs: list[Tensor] | None
    returns: bool  # `autograd.grad`, which leaves `.grad` alone
    ticks: bool
    where: Where
    thread: int = field(default_factory=threading.get_ident)
    traced: bool = False
    loss: Op | None = None
    trace: BackwardTrace | None = None
    reached: list[Pair] = field(default_factory=list)


class Observer:
    def __init__(self, recorder: Recorder) -> None:
        sites.add_framework(os.path.dirname(torch.__file__))
        self.recorder = recorder
        self.evidence = evidence = recorder.evidence
        evidence.framework = "torch"
        self.guard = Guard(self._halt)
        self.registry = registry = Registry(evidence)
        self.survey = Survey(evidence, registry)
        self.events = Events(evidence, registry)
        self.pulse = Pulse(evidence, registry)
        self.aliases = Aliases(evidence, registry)
        self.lineage = Lineage(evidence, registry)
        self.replicas = Replicas(evidence, registry, self.lineage)
        self.optimizers = Optimizers(evidence, registry)
        self.tracer = Tracer(registry, self.lineage, self.events, self.pulse, self.aliases)
        self.blame = Blame(evidence, self.lineage)
        self.non_finite = NonFinite(evidence)
        self.mode = TraceMode(self.guard, self.tracer, self._halt_trace)
        self.mode.on_error = self._note_memory
        self.schedule = schedule.Schedule(recorder.options)
        self.backward: Backward | None = None
        self.chronicle = Chronicle(recorder, registry) if recorder.options.history else None
        self.stepping = Stepping(self)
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
        self.guard.open = not self._halted
        self.pulse.ending = False
        self.recorder.on_fork = self._after_fork
        if self.chronicle is not None:
            self.chronicle.resume()
        if self.evidence.time:
            self.schedule.request_trace(self.evidence.time, self.evidence.steps)
        self._allow(schedule.OPS_BETWEEN_BACKWARDS)

    def keep_only(self, models: list[torch.nn.Module]) -> None:
        if models and self.chronicle is not None:
            tensors = (tensor for model in models for tensor in parameters_below(model))
            self.chronicle.only = {weight for tensor in tensors if (weight := self.registry.weights.get(tensor))}

    def refresh_survey(self) -> None:
        if self.registry.changed:
            self.survey.refresh()

    def bring_up_to_date(self) -> None:
        """For a reader. An update by hand is otherwise only noticed by the next backward."""
        if self.backward is None and not self.stepping.active:
            if self.pulse.moved_by_hand():
                self.end_stretch()
            if self.chronicle is not None:
                self.chronicle.bring_up_to_date(final=False)

    def stop(self) -> None:
        self.guard.run(self._close)
        self.guard.open = False
        self.mode.allowance = 0
        self.mode.place(False)
        self.guard.patches.undo()
        self.lineage.clear()
        self.backward, self.stepping.active = None, []
        if self.chronicle is not None:
            self.chronicle.release()

    def _close(self) -> None:
        if not (self.evidence.time or self.evidence.optimizers or self.evidence.out_of_memory):
            self.evidence.parameters.clear()
            return
        self.pulse.ending = True
        self.end_stretch()
        self.pulse.note_changes()
        self.replicas.digest(final=True)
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
        if self.backward is not None and self.backward.trace is not None:
            self.backward.trace.remove_hooks()
        self.backward, self.stepping.active = None, []
        self.pulse.after_backward()
        self.recorder.write()

    def _halt_trace(self, error: Exception) -> None:
        if tracebacks.raised_by_user(error):
            raise error
        self.recorder.fail(error)
        self._can_trace = self._complete = False
        self.mode.allowance = 0
        self.lineage.clear()

    # The trace

    def _allow(self, ops: int) -> None:
        self.mode.allowance = ops if self._can_trace else 0
        self.place_mode()

    def place_mode(self) -> None:
        if self.mode.compiled_depth:
            self.recorder.blind("code under torch.compile")
        if (
            self.tracing or self.mode.placed
        ) and not private.in_autograd_engine():  # which restores the stack when it is done
            opaque = any(step.opaque for step in self.stepping.active)
            self.mode.place(self.tracing and not (self.backward or self.mode.compiled_depth or opaque))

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
        self.replicas.identify()
        if len(self.evidence.optimizers) + self.evidence.steps < 64:
            self.survey.refresh()
            self.recorder.write()

    def alias_taken(self, tensor: Tensor, alias: Tensor) -> None:
        """The first few times that a line takes one, trace what becomes of it."""
        where = sites.here()
        key = where.key
        self.aliases.taken(tensor, alias, where)
        if where.library is None and self._woken_at.get(key) != self.evidence.time:
            self._woken_at[key] = self.evidence.time
            self._wakes[key] += 1
            if self._wakes[key] <= WAKES_PER_LINE and not self.tracing and self.evidence.time:
                self._complete = False
                self._allow(schedule.OPS_AFTER_WAKING)

    def plan_trace(self) -> None:
        evidence, pulse = self.evidence, self.pulse
        if pulse.surprised:
            self.schedule.request_trace(evidence.time, evidence.steps)
        if pulse.newcomer:
            self.schedule.request_look(evidence.time, evidence.steps)
        pulse.surprised = pulse.newcomer = False
        traced, self.mode.traced = self.mode.traced, 0
        cost = traced + probes.take_work() // schedule.ELEMENTS_PER_OP
        self._complete = self.schedule.traces(evidence.time, evidence.steps, cost, self._curious)
        if not self._complete and (traced or self.tracing):
            self.blame.forget()
            self.lineage.clear()
        self.mode.allowance = schedule.OPS_BETWEEN_BACKWARDS if self._complete and self._can_trace else 0

    # Backward

    def before_backward(self, roots: list[Tensor], inputs: list[Tensor] | None, returns: bool) -> Backward | None:
        if self.backward is not None:
            if self.backward.thread != threading.get_ident() and not private.in_autograd_engine():
                raise RuntimeError("backward ran in two threads at once, which gradwhy cannot follow")
            return None  # `Tensor.backward` calls `autograd.backward`, and reentrant checkpointing nests
        self.stepping.drop_dead()
        weights = [self.registry.weights.get(tensor) for tensor in inputs or []]
        ticks = not returns or any(weight and (weight.held or not weight.record.input_like) for weight in weights)
        backward = self.backward = Backward(roots, inputs, returns, ticks, sites.here())
        self.place_mode()
        if ticks:
            self._tick(backward)
        return backward

    def _tick(self, backward: Backward) -> None:
        evidence, pulse, traced = self.evidence, self.pulse, self.tracing
        self.end_stretch()
        if traced or self.schedule.looks(evidence.time, evidence.steps):
            self.refresh_survey()
            pulse.start_looking()
            self._curious = self.aliases.count_piles()
        else:
            pulse.looking = False
        self.registry.bury()
        self.check_limit()
        if pulse.looking:
            self.replicas.identify()
        self.replicas.before_backward(backward.where, traced)
        sources = [source for root in backward.roots if traced and (source := self.lineage.source(root))]
        evidence.time += 1
        evidence.backwards += 1
        evidence.last_backward, evidence.graphless = backward.where.site(), None
        if sources:
            backward.loss = sources[0] if len(sources) == 1 else self._joint(sources)
            self.blame.examine(backward.loss, self._complete)
            self.registry.publish_used()
        backward.traced = traced
        if traced and (self.schedule.thorough or pulse.newly_zero()):
            backward.trace = BackwardTrace(backward.roots, self.lineage, self.registry, self.guard)
        self._note_loss(backward)
        pulse.before_backward(backward.where, self.non_finite.ongoing)

    def _joint(self, losses: list[Op]) -> Op:
        joint = self.lineage.new("add", sites.here(), losses)
        joint.graph, joint.total = True, sum(loss.total or 0.0 for loss in losses)
        return joint

    def _note_loss(self, backward: Backward) -> None:
        self.non_finite.before_backward(backward.roots, backward.loss, backward.where, self.pulse.looking)
        if self.pulse.looking and backward.roots and (loss := probes.largest(backward.roots[0])) is not None:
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
                self._note_graphless(backward)
            else:
                self._note_memory(error)
            self.pulse.after_backward()
            self.lineage.next_backward(backward.loss.joined if backward.loss else 0)
            self.plan_trace()
            self.write_if_due(error is not None)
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
            self.refresh_survey()
            self.survey.note_modes()
            pulse.mark_newcomers()
            if self.chronicle is not None:
                self.chronicle.after_backward(pulse.gradients, any(step.closure for step in self.stepping.active))
        roots, reached = backward.roots, backward.reached
        pulse.surprised |= self.non_finite.after_backward(roots, reached, backward.trace, backward.where, pulse.looking)

    def _note_memory(self, error: BaseException) -> None:
        if self.tracing and memory.is_exhausted(error):
            nodes = nodes_below([probes.node_of(tensor) for tensor, _ in self.lineage.values.items()])
            self.evidence.out_of_memory = memory.holders(nodes, self.lineage.site_of_node)
            self.recorder.write()

    def _note_graphless(self, backward: Backward) -> None:
        reads = self.lineage.weights_in(backward.loss.reads if backward.loss else 0)
        self.survey.refresh()
        self.evidence.graphless = GraphlessLoss(
            backward.where.site(),
            self.evidence.steps,
            traced=backward.traced,
            parameters=[weight.record.id for weight in reads],
            disabled_at=None if torch.is_grad_enabled() else self.events.disabled_at(),
        )

    def write_if_due(self, now: bool = False) -> None:
        time = self.evidence.time
        if now or (time <= 64 and time.bit_count() == 1) or not self.recorder.writing:
            self.recorder.write()

    def check_limit(self) -> None:
        limit, evidence = self.recorder.options.steps, self.evidence
        if limit is not None and not self.stepping.active:
            if evidence.steps >= limit or evidence.time - self.update_time >= max(limit, PASSES_WITHOUT_UPDATE):
                self.aliases.count_piles()
                if self.chronicle is not None:
                    self.chronicle.bring_up_to_date(final=True)
                self.recorder.reach_limit()


def _values(result: Any) -> list[Any]:
    return list(result.values() if isinstance(result, dict) else result)
