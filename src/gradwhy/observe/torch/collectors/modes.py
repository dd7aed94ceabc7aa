"""Calls of `train` and `eval`, and the ops that depend on them. Validation is seldom traced, so those are wrapped."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gradwhy.evidence.modes import Layer, Modes
from gradwhy.observe.collector import Backward, Collector
from gradwhy.observe.hooks import tracebacks
from gradwhy.observe.hooks.patches import argument
from gradwhy.observe.loop import Loop
from gradwhy.observe.torch import private
from gradwhy.observe.torch.calls import OpHooks
from gradwhy.observe.torch.collectors.eval_switches import EvalSwitches
from gradwhy.observe.torch.collectors.noisy_passes import NoisyPasses


class ModesCollector(Collector):
    def __init__(self, loop: Loop, op_hooks: OpHooks) -> None:
        self._loop = loop
        modes = loop.evidence.modes = Modes()
        self._switches = EvalSwitches(loop, modes.left_in_eval)
        self._passes = NoisyPasses(loop, op_hooks, modes.noisy_passes)
        self._switching = False  # `train` calls itself for each layer

    def install(self) -> None:
        guard = self._loop.guard
        guard.passing |= {self._before_switch, self._after_switch, self._switches.ran_without_graph, self._passes.ran}
        guard.wrap(nn.Module, "train", self._before_switch, self._after_switch, unless=lambda: self._switching)
        for owner, name in private.mode_operators():
            read = _dropout if "dropout" in name else _READERS.get(name, lambda _: False)
            layer: Layer = "BatchNorm" if name == "batch_norm" else "dropout"
            guard.patches.set(owner, name, self._watched(getattr(owner, name), read, layer))

    def _before_switch(self, *args: Any, **kwargs: Any) -> bool:
        self._switching = True
        training = argument(args, kwargs, 1, "mode") is not False
        self._passes.switched(training)
        (self._switches.to_train if training else self._switches.to_eval)(args[0])
        return True

    def _after_switch(self, *_: object) -> None:
        self._switching = False

    def _watched(self, original: Callable[..., Any], read: Callable[..., Any], layer: Layer) -> Callable[..., Any]:
        guard, evidence, switches, passes = self._loop.guard, self._loop.evidence, self._switches, self._passes

        def tell(action: Callable[..., None], *args: Any) -> None:
            busy, guard.thread.busy = guard.thread.busy, False  # as it is inside an op that the trace has intercepted
            try:
                guard.run(action, *args)
            finally:
                guard.thread.busy = busy

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            training = None if is_dynamo_compiling() else read(args)
            if training and passes.done_at != evidence.time and not torch.is_grad_enabled():
                tell(passes.ran, layer, guard.thread.busy)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                tracebacks.drop_our_frames(error)
                raise
            if training is False and switches.open and switches.done_at != evidence.time:
                if torch.is_grad_enabled():
                    tell(switches.ran, layer, result[0] if type(result) is tuple else result)
                elif switches.awaits_validation:
                    tell(switches.ran_without_graph)
            return result

        private.never_compile(wrapper, callees=True)
        private.script_like(wrapper, original)
        return wrapper

    def after_backward(self, backward: Backward) -> None:
        self._passes.after_backward(backward)
        self._switches.bring_up_to_date()

    def bring_up_to_date(self, final: bool) -> None:
        self._switches.bring_up_to_date()


# Each gives the op's `training` flag, or None if that makes no difference. An argument may be a proxy of torch.fx.


def _dropout(args: tuple[Any, ...]) -> bool | None:
    return args[2] if len(args) == 3 and type(args[2]) is bool and type(args[1]) is float and args[1] else None


def _batch_norm(args: tuple[Any, ...]) -> bool | None:
    return args[5] if len(args) > 5 and type(args[5]) is bool and isinstance(args[3], Tensor) else None


def _recurrent(args: tuple[Any, ...]) -> bool | None:
    """A packed sequence takes one argument more. Dropout is only between layers."""
    if len(args) != 9:
        return None
    layers, *rest = args[4:7] if type(args[3]) is bool else args[5:8]
    return _dropout((None, *rest)) if type(layers) is int and layers > 1 else None


_READERS = {"batch_norm": _batch_norm, "lstm": _recurrent, "gru": _recurrent}
