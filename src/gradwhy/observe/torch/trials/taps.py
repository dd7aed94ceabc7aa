"""The two places at which a trial gets at the data: the call of a model, and the op where it meets its targets."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradwhy.evidence.trials import place
from gradwhy.observe.collector import Collector
from gradwhy.observe.collectors.trial import TrialCollector
from gradwhy.observe.loop import Loop, LoopPart
from gradwhy.observe.source import sites
from gradwhy.observe.torch import ops, private
from gradwhy.observe.torch.collectors.objectives import LOSS_FUNCTIONS

_PAIRINGS = LOSS_FUNCTIONS | {"sub", "mul", "gather", "take_along_dim", "getitem"}


def mapped(value: Any, change: Callable[[Any], Any], kind: type = Tensor) -> Any:
    """With each part of that kind changed. A container in which nothing changes stays the same object."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        parts = mapped(old := list(value.values()), change, kind)
        return value if parts is old else type(value)(zip(value, parts, strict=True))
    if isinstance(value, list | tuple):
        parts = [mapped(part, change, kind) for part in value]
        if any(new is not part for new, part in zip(parts, value, strict=True)):
            return getattr(value, "_make", type(value))(parts)
    return value


def found_in(value: Any, kind: type = Tensor) -> list[Any]:
    found: list[Any] = []

    def note(part: Any) -> Any:
        found.append(part)
        return part

    mapped(value, note, kind)
    return found


class _Depth(threading.local):
    modules = 0


class Taps(LoopPart, Collector, TorchFunctionMode):
    def __init__(self, loop: Loop, trial: TrialCollector) -> None:
        super().__init__(loop)
        self._trial, self._change = trial, trial.change
        self._depth = _Depth()
        self._specs: dict[Any, ops.Spec] = {}
        self._target_index: int | None = None  # among the tensors that the loss is given

    def install(self) -> None:
        guard = self._loop.guard
        call = guard.instead(getattr(nn.Module, private.CALL_FUNCTION), self._call)
        guard.patches.set(nn.Module, private.CALL_FUNCTION, call)
        private.set_mode_stack([*private.mode_stack(), self])

    def given(self, key: str, tensor: Tensor) -> Tensor:
        """Returns what the model gets in place of this input."""
        return tensor

    def returned(self, output: Any) -> None: ...

    def scored(self, name: str, prediction: Tensor, target: Tensor) -> Tensor:
        """Returns what the loss gets in place of this target."""
        return target

    def run(self, spec: ops.Spec, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def _call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        guard = self._loop.guard
        is_model = not self._depth.modules and not private.in_autograd_engine()
        if is_model := is_model and next(module.parameters(), None) is not None:
            args, kwargs = guard.run(self._given_all, type(module).__name__, (args, kwargs)) or (args, kwargs)
        self._depth.modules += 1
        try:
            output = original(module, *args, **kwargs)
        finally:
            self._depth.modules -= 1
        if is_model:
            guard.run(self.returned, output)
        return output

    def _given_all(self, model: str, arguments: Any) -> Any:
        keys = {id(tensor): f"{model}:{number}" for number, tensor in enumerate(found_in(arguments))}

        def change(tensor: Tensor) -> Tensor:
            is_data = not (tensor.requires_grad or tensor.is_nested or tensor.is_complex()) and tensor.dim() > 0
            return self.given(keys[id(tensor)], tensor) if is_data and is_dense(tensor) and tensor.numel() else tensor

        return mapped(arguments, change)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        spec = self._specs.get(func) or self._specs.setdefault(func, ops.Spec(func))
        arguments = args, kwargs or {}
        if spec.name in _PAIRINGS and self._change.loss:
            arguments = self._loop.guard.run(self._paired, spec.name, arguments) or arguments
        return self.run(spec, func, *arguments)

    def _paired(self, name: str, arguments: Any) -> Any:
        if len(tensors := found_in(arguments)) < 2 or place(sites.here().site()) != self._change.loss:
            return None
        if [tensor.requires_grad for tensor in tensors[:2]].count(True) == 1:  # validation then has them in that order
            self._target_index = -1 if name == "getitem" else int(tensors[0].requires_grad)
        if self._target_index is None:
            return None
        target = tensors[self._target_index]
        new = self.scored(name, tensors[1 if self._target_index == 0 else 0], target)
        return mapped(arguments, lambda tensor: new if tensor is target else tensor)


def is_dense(tensor: Tensor) -> bool:
    return str(tensor.layout) == "torch.strided" and not (tensor.is_nested or tensor.is_meta)
