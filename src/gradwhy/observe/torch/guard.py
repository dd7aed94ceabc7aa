"""The one way into our code from the user's program. Nothing that goes wrong behind it comes back out."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_compiling

from gradwhy.observe import tracebacks
from gradwhy.observe.patches import Patches
from gradwhy.observe.torch import private

P = ParamSpec("P")
R = TypeVar("R")


class _ThreadState(threading.local):
    busy = False  # in our code, or in an op that the trace has intercepted


class Guard:
    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self.open = True
        self.thread = _ThreadState()
        self.patches = Patches()
        self._on_failure = on_failure
        self._lock = threading.RLock()

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def run(self, action: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R | None:
        thread = self.thread
        if thread.busy or not self.open:
            return None
        try:
            thread.busy = True
            if private.has_dispatch_mode() or private.in_transform() or _capturing():
                return self._run_unseen(action, *args, **kwargs)
            with self._lock, private.without_overrides():
                return action(*args, **kwargs)
        except Exception as error:
            if tracebacks.raised_by_user(error):
                raise
            self._on_failure(error)
            return None
        finally:
            thread.busy = False

    def _run_unseen(self, action: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R | None:
        """Our probes must not enter a recorded graph, nor be counted by the user's own dispatch mode."""
        if private.in_transform() or _capturing():
            return None
        with self._lock, private.without_overrides(), private.without_dispatch_modes():
            return action(*args, **kwargs)

    def hook(self, action: Callable[..., object]) -> Callable[..., None]:
        def hook(*args: Any) -> None:
            if not is_compiling():
                self.run(action, *args)

        private.never_compile(hook, callees=False)
        return hook

    def around(
        self,
        original: Callable[..., Any],
        before: Callable[..., Any] | None = None,
        after: Callable[[Any, Any, BaseException | None], object] | None = None,
        unless: Callable[[], object] | None = None,
    ) -> Callable[..., Any]:
        """`before` gets the call's arguments. If it returns something, `after` gets that, the result and the error."""

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            token = None if unless and unless() else args if before is None else self.run(before, *args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                if after is not None and token is not None:
                    self.run(after, token, None, error)
                tracebacks.drop_our_frames(error)
                raise
            if after is not None and token is not None:
                self.run(after, token, result, None)
            return result

        private.never_compile(wrapper, callees=False)
        if unless is not None:
            private.never_compile(unless, callees=True)
        return wrapper

    def wrap(
        self,
        owner: Any,
        name: str,
        before: Callable[..., Any] | None = None,
        after: Callable[[Any, Any, BaseException | None], object] | None = None,
        unless: Callable[[], object] | None = None,
    ) -> None:
        self.patches.set(owner, name, self.around(getattr(owner, name), before, after, unless))


def _capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


private.never_compile(Guard.run, callees=True)
private.never_compile(tracebacks.drop_our_frames, callees=True)
