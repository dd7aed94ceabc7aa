"""Keeps what gradwhy does out of torch's recorded graphs, its modes and its compiler."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling

from gradwhy.observe.hooks import guard, tracebacks
from gradwhy.observe.torch import private

R = TypeVar("R")


class Guard(guard.Guard):
    is_compiling = staticmethod(torch.compiler.is_dynamo_compiling)
    never_compile = staticmethod(private.never_compile)

    def _unseen(self, action: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R | None:
        if is_compiling() or private.in_transform() or is_capturing():
            return None
        with private.without_overrides():
            if private.has_dispatch_mode():
                with private.without_dispatch_modes():
                    return super()._unseen(action, args, kwargs)
            return action(*args, **kwargs) if self.first is None else super()._unseen(action, args, kwargs)

    def around(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
        wrapper = super().around(original, *args, **kwargs)
        private.script_like(wrapper, original)
        return wrapper


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


private.never_compile(Guard.run, callees=True)
private.never_compile(Guard.count, callees=True)
private.never_compile(tracebacks.drop_our_frames, callees=True)
