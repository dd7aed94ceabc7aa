"""The one way into our code from the user's program. Nothing that goes wrong behind it comes back out."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from gradwhy.observe.hooks import tracebacks
from gradwhy.observe.hooks.patches import Patches
from gradwhy.observe.source import sites

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")
B = TypeVar("B")
Call = Callable[..., Any]
After = Callable[[Any, Any, BaseException | None], object]


class ThreadState(threading.local):
    busy = False  # in our code, or in an op that the trace has intercepted


class Guard:
    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self.open = True
        self.thread = ThreadState()
        self.first: Callable[[], None] | None = None  # to be done before the next action,
        self.passing: set[Callable[..., object]] = {sites.kind_of}  # unless that is one of these
        self.on_interrupt: Callable[[], None] = lambda: None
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
            with self._lock:
                return self._unseen(action, args, kwargs)
        except BaseException as error:
            if self._passes_on(error):
                raise
            return None
        finally:
            thread.busy = False

    def count(self, action: Callable[[A, B], None], first: A, second: B) -> None:
        """A quicker `run`, for what touches no tensor and shares nothing with the tracker."""
        try:
            if self.open and not self.thread.busy:
                action(first, second)
        except BaseException as error:
            if self._passes_on(error):
                raise

    def _passes_on(self, error: BaseException) -> bool:
        if not isinstance(error, Exception) or self.is_users(error):
            self.on_interrupt()
            return True
        with contextlib.suppress(Exception):  # tidying up may meet the same bug
            self._on_failure(error)
        return False

    def _unseen(self, action: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R | None:
        """Act so that the framework takes no notice, or not at all."""
        if self.first is not None and action not in self.passing:
            self.first()
        return action(*args, **kwargs)

    def do_first(self) -> None:
        """End the fast path, for an action that it lets pass and that turns out to need the tracker."""
        if self.first is not None:
            self.first()

    def is_users(self, error: Exception) -> bool:
        return tracebacks.raised_by_user(error)

    def is_users_file(self, file: str) -> bool:
        kind = sites.known_kind(file)
        return (self.run(sites.kind_of, file) if kind is None else kind) == sites.USER

    @staticmethod
    def is_compiling() -> bool:
        """Whether a compiler is reading this very call."""
        return False

    @staticmethod
    def never_compile(function: Callable[..., Any], *, callees: bool) -> None:
        """For a framework that has a compiler."""

    def hook(self, action: Callable[..., object]) -> Callable[..., None]:
        is_compiling = self.is_compiling

        def hook(*args: Any) -> None:
            if not is_compiling():
                self.run(action, *args)

        self.never_compile(hook, callees=False)
        return hook

    def around(
        self, original: Call, before: Call | None = None, after: After | None = None, unless: Call | None = None
    ) -> Call:
        """`before` gets the call's arguments. If it returns something, `after` gets that, the result and the error."""
        is_compiling = self.is_compiling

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

        self.never_compile(wrapper, callees=False)
        if unless is not None:
            self.never_compile(unless, callees=True)
        return wrapper

    def instead(self, original: Call, call: Call, unless: Call | None = None) -> Call:
        """`call` runs in the original's place, and is given that and the arguments. It is not behind the guard."""
        is_compiling = self.is_compiling

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            try:
                return original(*args, **kwargs) if unless and unless() else call(original, *args, **kwargs)
            except BaseException as error:
                tracebacks.drop_our_frames(error)
                raise

        self.never_compile(wrapper, callees=False)
        self.never_compile(call, callees=False)
        return wrapper

    def wrap(
        self, owner: Any, name: str, before: Call | None = None, after: After | None = None, unless: Call | None = None
    ) -> None:
        self.patches.set(owner, name, self.around(getattr(owner, name), before, after, unless))
