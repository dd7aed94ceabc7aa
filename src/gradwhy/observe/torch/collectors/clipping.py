"""Torch's functions that clip gradients."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from gradwhy.observe.collectors.clipping import ClippingCollector
from gradwhy.observe.hooks import tracebacks
from gradwhy.observe.hooks.patches import argument
from gradwhy.observe.torch import private


class TorchClipping(ClippingCollector):
    def install(self) -> None:
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            clip = self._loop.guard.instead(getattr(nn.utils, name), self._clip)
            self._loop.guard.patches.set(nn.utils, name, clip)
            self._loop.guard.patches.set(nn.utils.clip_grad, name, clip)

    def _clip(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        guard, given = self._loop.guard, argument(args, kwargs, 0, "parameters")
        was_busy = guard.thread.busy
        if isinstance(given, Iterator):
            # Hand on an iterator of the same kind: torch warns about an empty generator.
            is_generator, given = inspect.isgenerator(given), list(given)
            again = (tensor for tensor in given) if is_generator else iter(given)
            args, kwargs = ((again, *args[1:]), kwargs) if args else ((), {**kwargs, "parameters": again})
        try:
            if isinstance(given, Tensor | list | tuple):
                tensors = [given] if isinstance(given, Tensor) else list(given)
                if self._loop.awaits_fast_step() and _any_gradient(tensors):
                    # All is well, so no hook needs to run inside it, unless a skim follows its ops.
                    guard.thread.busy = was_busy or not private.has_function_mode()
                else:
                    guard.run(self.note, tensors)
            return tracebacks.call_as(sys._getframe(2), original, args, kwargs)
        finally:
            guard.thread.busy = was_busy


def _any_gradient(tensors: list[Tensor]) -> bool:
    return any(type(tensor) is nn.Parameter and tensor.grad is not None for tensor in tensors)


private.never_compile(_any_gradient, callees=True)
