"""Lines that set a part of a gradient to 0, to hold those elements still, and whether they then stay still."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from gradwhy.evidence.gradients import Masking
from gradwhy.observe.collector import Backward, Collector, Step
from gradwhy.observe.loop import Loop, LoopPart
from gradwhy.observe.registry import Weight
from gradwhy.observe.source import sites
from gradwhy.observe.torch import measure
from gradwhy.observe.torch.calls import Call, OpHooks
from gradwhy.observe.trace.vocabulary import names

MAX_WEIGHTS = 64
WRITES = names("setitem mul masked_fill index_fill")


@dataclass
class _Mask:
    """Its arrays are samples of the weight's elements."""

    masking: Masking
    zeroed: NDArray[Any]  # by the line, at some step
    always: NDArray[Any]  # had no gradient at any step
    values: NDArray[Any] | None = None  # before the last step


class MaskingsCollector(LoopPart, Collector):
    def __init__(self, loop: Loop, op_hooks: OpHooks) -> None:
        super().__init__(loop)
        self._maskings: list[Masking] = []
        self._evidence.maskings = self._maskings
        self._masks: dict[Weight, _Mask] = {}
        self._read: tuple[Weight, NDArray[Any]] | None = None  # the gradient that the user's code has just taken
        op_hooks.after(["grad"], self._gradient_read)
        op_hooks.after(WRITES, self._written)

    def _gradient_read(self, call: Call, gradient: Any, _: object) -> None:
        weight, self._read = self._registry.weights.get(call.tensors[0]), None
        if weight and weight.held and gradient is not None and not self._loop.active_steps and not call.spec.assigns:
            if call.caller and sites.kind_of(call.caller.f_code.co_filename) == sites.USER:
                self._read = None if (values := measure.subset(gradient)) is None else (weight, values != 0)

    def _written(self, call: Call, *_: object) -> None:
        if self._read is None or call.target is None or not call.sources[0]:
            return
        (weight, filled), now = self._read, measure.subset(call.target)
        if call.sources[0].is_gradient_of is weight and now is not None and now.shape == filled.shape:
            zeroed = filled & (now == 0)
            if weight in self._masks:
                self._masks[weight].zeroed |= zeroed
            elif zeroed.any() and len(self._masks) < MAX_WEIGHTS:
                self._masks[weight] = _Mask(Masking(sites.here().site(), weight.record.id), zeroed, now == 0)
                self._maskings.append(self._masks[weight].masking)

    def before_step(self, step: Step) -> None:
        for tensor, weight in step.pairs if self._masks and self._loop.tracing else ():
            if (mask := self._masks.get(weight)) and tensor.grad is not None:
                if (gradient := measure.subset(tensor.grad)) is not None and gradient.shape == mask.always.shape:
                    mask.always &= gradient == 0
                    mask.values = measure.subset(tensor)

    def before_backward(self, backward: Backward) -> None:
        """Not right after the step, as a script may write the old values back."""
        for weight, mask in self._masks.items():
            old, mask.values, tensor = mask.values, None, self._registry.weights.at(weight.key)
            now = None if old is None or tensor is None else measure.subset(tensor)
            if old is not None and now is not None and now.shape == old.shape:
                held = mask.zeroed & mask.always
                mask.masking.steps += 1
                mask.masking.drifted += bool(held.any() and (now != old)[held].mean() > 0.5)
                mask.masking.share = float(mask.always.mean())
