"""The cheapest way through the commonest loop: clear, one backward that reaches every weight, perhaps clip, one step.

Between looks, such a step is only checked to be like the last one, and counted. At the first difference, and at any
event that needs the pulse, the cruise ends: the steps are booked as the pulse would have, and it gets the current one.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from itertools import repeat
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from gradwhy.observe.common.optimizers import NEGLIGIBLE_RATE
from gradwhy.observe.common.registry import Weight
from gradwhy.observe.common.stepping import Step
from gradwhy.observe.sites import Where
from gradwhy.observe.torch import private, probes
from gradwhy.observe.torch.guard import is_capturing

if TYPE_CHECKING:
    from gradwhy.observe.torch.observer import Backward, Observer

OFF, WAITING, IN_BACKWARD, FILLED, IN_CLIP, IN_STEP = range(6)
SHORTEST = 3  # steps, for a cruise to be worth beginning
LONGEST_REST = 256


class Cruise:
    def __init__(self, observer: "Observer") -> None:
        self._observer = observer
        self._evidence = observer.evidence
        self.phase = OFF
        self.where: Where | None = None  # of the last backward
        self.handed_over: Backward | None = None  # one that was running when the cruise ended
        self._caller: tuple[CodeType | None, int] = (None, 0)
        self._tensors: list[Callable[[], Any]] = []
        self._weights: list[Weight] = []
        self._zeroes = False  # the loop keeps its gradients' tensors, so only their versions show a backward
        self._before: list[tuple[Tensor, int]] = []
        self._canary: Callable[[], Any] | None = None
        self._losses: list[Tensor] = []
        self._on_host = True
        self._steps = self._allowed = self._rest = self._resume = 0

    def consider(self, optimizer: torch.optim.Optimizer, step: Step) -> None:
        observer, evidence, stepper = self._observer, self._evidence, step.stepper
        if evidence.time < self._resume or observer.pulse.looking or observer.tracing or self.where is None:
            return
        allowed = observer.schedule.quiet_passes(evidence.time, evidence.steps)
        if (limit := observer.recorder.options.steps) is not None:
            allowed = min(allowed, limit - evidence.steps - 1)
        if allowed < SHORTEST:
            return
        leaves = [pair for pair in observer.registry.weights.items() if pair[0].requires_grad and pair[0].is_leaf]
        if not (self._is_calm(step) and _is_regular(step, leaves, evidence.time)):
            self._back_off()
            return
        leaves = [pair for pair in leaves if pair[1].reached_time == evidence.time]
        references = observer.registry.weights.reference
        self._tensors, self._weights = [references(tensor) for tensor, _ in leaves], [weight for _, weight in leaves]
        self._on_host = all(probes.on_host(tensor) for tensor, _ in leaves)
        self._zeroes = not all(weight.began_empty for weight in self._weights)
        canary = observer.non_finite.canaries.get(self.where.path)
        self._canary = self._tensors[self._weights.index(canary)] if self._on_host and canary in self._weights else None
        self._optimizer, self._stepper, self._held = weakref.ref(optimizer), stepper, [w for _, w in step.pairs]
        self._floor = NEGLIGIBLE_RATE * max(group.peak_rate for group in stepper.record.groups)
        self._steps, self._allowed, self.phase = 0, allowed, WAITING
        observer.guard.first = self.end

    def _is_calm(self, step: Step) -> bool:
        observer, record = self._observer, step.stepper.record
        pulse, chronicle = observer.pulse, observer.chronicle
        return (
            observer.optimizers.steps_alone(step.stepper)
            and observer.recorder.writing
            and not (self._evidence.ranks > 1 or observer.non_finite.ongoing or pulse.surprised or pulse.doubtful)
            and not (record.unfed.count or any(group.stalled.count for group in record.groups))
            and not any(clipping.idle.count for clipping in self._evidence.clippings)
            and not (chronicle is not None and chronicle.keeps)
        )

    def _back_off(self) -> None:
        self._rest = min(2 * self._rest + 1, LONGEST_REST)
        self._resume = self._evidence.time + self._rest

    # These run outside the guard, which would cost more than they do. So they change nothing until all is checked.

    def begins_backward(self, loss: Tensor, caller: FrameType) -> bool:
        try:
            last, self._caller = self._caller, (caller.f_code, caller.f_lasti)
            if self.phase != WAITING or self._steps >= self._allowed or last[0] is not caller.f_code:
                return False
            if last[1] != caller.f_lasti or type(loss) is not Tensor or private.has_any_mode():
                return False
            if self._zeroes:
                self._before = [(gradient := tensor().grad, private.version(gradient)) for tensor in self._tensors]
            else:
                for tensor in self._tensors:
                    if tensor().grad is not None:
                        return False
            if not (math.isfinite(loss.item()) if self._on_host else self._keeps(loss)):
                return False
        except Exception:
            return False
        self.phase = IN_BACKWARD
        return True

    def _keeps(self, loss: Tensor) -> bool:
        if is_capturing() or loss.dim():
            return False
        self._losses.append(loss.detach())
        return True

    def ends_backward(self) -> bool:
        try:
            if self.phase != IN_BACKWARD:
                return False
            for tensor in self._tensors:
                if tensor().grad is None:
                    return False
            for gradient, version in self._before:
                if private.version(gradient) == version:
                    return False
            if self._canary is not None and not math.isfinite(self._canary().grad.sum().item()):
                return False
        except Exception:
            return False
        self.phase = FILLED
        return True

    def begins_clip(self, tensors: Sequence[Tensor]) -> bool:
        try:
            if self.phase != FILLED or not any(type(t) is nn.Parameter and t.grad is not None for t in tensors):
                return False
        except Exception:
            return False
        self.phase = IN_CLIP
        return True

    def ends_clip(self) -> None:
        if self.phase == IN_CLIP:
            self.phase = FILLED

    def begins_step(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            if self.phase != FILLED or optimizer is not self._optimizer() or len(args) > 1 or kwargs:
                return False
            for group in optimizer.param_groups:
                if type(group["lr"]) is not float or not group["lr"] > self._floor:
                    return False
        except Exception:
            return False
        evidence = self._evidence
        evidence.time += 1
        evidence.backwards += 1
        evidence.steps += 1
        self._steps += 1
        self.phase, self._before = IN_STEP, []
        return True

    def ends_step(self, *_: object) -> bool:
        if self.phase != IN_STEP:
            return False
        self.phase = WAITING
        return True

    # Behind the guard again

    def end(self) -> None:
        observer, phase, self.phase = self._observer, self.phase, OFF
        observer.guard.first, self._tensors, self._canary = None, [], None
        self._rest = self._rest if self._steps < SHORTEST else 0
        if self._steps < SHORTEST:
            self._back_off()
        if self._steps:
            self._book(self._steps)
        self._losses, before, self._before = [], self._before, []
        if phase in (IN_BACKWARD, FILLED, IN_CLIP):
            observer.pulse.known_before = dict(zip(self._weights, before or repeat((None, 0)), strict=False))
            backward = self.handed_over = observer.before_backward([], None, False, self.where)
            observer.pulse.known_before = {}
            if phase != IN_BACKWARD and backward is not None:
                self.handed_over = None
                observer.after_backward(backward, None, None)

    def _book(self, steps: int) -> None:
        observer, time, record = self._observer, self._evidence.time, self._stepper.record
        for weight in self._weights:
            weight.record.reached += steps
            weight.record.dry.looks += steps
            weight.reached_time = time
        for weight in self._held:
            weight.stepped_time = time
            weight.updates += steps
        record.steps += steps
        record.unfed.looks += steps
        for group in record.groups:
            group.stalled.looks += steps
        record.time = observer.pulse.step_time = observer.update_time = time
        self._stepper.backwards = self._evidence.backwards
        if self.where is not None:
            observer.non_finite.check_later(self._losses[:steps], self.where, self._evidence.steps - steps)


def _is_regular(step: Step, leaves: list[tuple[Tensor, Weight]], time: int) -> bool:
    """The last backward reached all that the optimizer can train, and nothing else."""
    held = {weight for tensor, weight in step.pairs if tensor.requires_grad}
    reached = {weight for tensor, weight in leaves if weight.reached_time == time and type(tensor) is nn.Parameter}
    others = any(weight.reached_time == time and weight not in reached for _, weight in leaves)
    return bool(held) and held == reached and not others and not any(weight.record.dry.count for weight in held)


for _check in (Cruise.begins_backward, Cruise.ends_backward, Cruise.begins_clip, Cruise.ends_clip):
    private.never_compile(_check, callees=True)
