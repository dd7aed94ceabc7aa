"""The torch function mode that shows us every op of a traced step, and its place on torch's stack of modes."""

import sys
import threading
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from gradwhy.observe.hooks import tracebacks
from gradwhy.observe.hooks.patches import Patches
from gradwhy.observe.source import names, sites
from gradwhy.observe.torch import measure, ops, private
from gradwhy.observe.torch.calls import operands_of
from gradwhy.observe.torch.guard import Guard
from gradwhy.observe.torch.route import Route

IDLE_OPS = 61  # between tries to lift a spent mode; a prime, so that they fall on different ops of a loop

_has_torch_function = torch.overrides.has_torch_function
_OPTIMIZER_FOLDER = torch.optim.__path__[0]


class Tracer(Protocol):
    def before(
        self, spec: ops.Spec, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], caller: FrameType | None, /
    ) -> Any: ...

    def after(self, call: Any, result: Any, /) -> None: ...


class TraceMode(TorchFunctionMode):
    def __init__(self, guard: Guard, tracer: Tracer, on_failure: Callable[[Exception], None]) -> None:
        self._guard = guard
        self._tracer = tracer
        self._on_failure = on_failure
        self._specs: dict[Any, ops.Spec] = {}
        self.allowance = 0
        self.traced = 0
        self.route: Route | None = None  # since the last backward
        self.skim_length = 0  # up to which the route is followed without a trace
        self.compiled_depth = 0
        self.missed_transform = False
        self.on_error: Callable[[BaseException], None] = lambda error: None
        self.on_move: Callable[[], None] = lambda: None
        self.placed: set[int] = set()  # the threads on whose stack it is
        self._idle_ops = 0
        self._until_next_call = Patches()

    @property
    def is_wanted(self) -> bool:
        return self.allowance > 0 or (self.route is not None and self.route.length < self.skim_length)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        spec = self._specs.get(func)
        if spec is not None and spec.quiet and measure.ORDINARY.issuperset(types):
            try:
                return func(*args, **kwargs)
            except BaseException as error:
                tracebacks.drop_our_frames(error)
                raise
        guard, thread = self._guard, self._guard.thread
        caller = _caller(sys._getframe(1))
        call = None
        if not self.is_wanted:
            self._idle_ops += 1
            if self._idle_ops % IDLE_OPS == 0:
                guard.run(self._leave_soon)
        elif not ((spec and spec.ignored) or (caller and caller.f_code.co_filename.startswith(_OPTIMIZER_FOLDER))):
            call = guard.run(self.before_op, func, args, kwargs, caller)
            self.missed_transform |= call is None and private.in_function_transform()
        was_busy = thread.busy
        try:
            thread.busy = True  # torch has taken the mode off the stack, and will put it back
            result = tracebacks.call_as(caller, func, args, kwargs)
        except BaseException as error:
            thread.busy = was_busy
            guard.run(self.on_error, error)
            tracebacks.drop_our_frames(error)
            raise
        finally:
            thread.busy = was_busy
        if call:
            guard.run(self._after_op, call, result)
        return result

    def before_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None) -> Any:
        try:
            spec = self._specs.get(func)
            if spec is None:
                spec = self._specs[func] = ops.Spec(func)
            if spec.ignored:
                return None
            tensors = operands_of(spec, args, kwargs)
            if self.route is not None:
                self.route.add(spec, tensors, caller)
            if self.allowance <= 0:
                return None
            self.allowance -= 1
            self.traced += 1
            return self._tracer.before(spec, args, kwargs, tensors, caller)
        except Exception as error:
            self._on_failure(error)
            return None

    def _after_op(self, call: Any, result: Any) -> None:
        try:
            self._tracer.after(call, result)
        except Exception as error:
            self._on_failure(error)

    def _leave_soon(self) -> None:
        """Torch puts a mode back after each op, so a spent one cannot leave by itself. A layer's call lifts it."""
        self._until_next_call.undo()
        if measure.in_forward():
            call = self._guard.around(getattr(nn.Module, private.CALL_FUNCTION), lambda *_, **__: self.on_move())
            self._until_next_call.set(nn.Module, private.CALL_FUNCTION, call)

    def pass_over(self) -> None:
        """What runs until the mode is next placed counts as one op."""
        self.place(False)
        self.traced += self.allowance > 0

    def lift_around(self, context: Any) -> None:
        """A mode that is on during a compiled call is compiled into it, and changes the graphs and the bits."""

        def move(levels: int) -> None:
            self.compiled_depth = max(self.compiled_depth + levels, 0)
            self.on_move()

        def enter() -> Callable[[], None]:
            self._guard.run(move, 1)
            return leave

        leave = self._guard.hook(lambda: move(-1))
        self._guard.patches.on_undo(private.around_compiled_calls(context, enter))

    def place(self, present: bool) -> None:
        """The stack is not ours. Others pop what they pushed from the top, so we go in at the bottom."""
        self._until_next_call.undo()
        (self.placed.add if present else self.placed.discard)(threading.get_ident())
        stack = private.mode_stack()
        if present != any(mode is self for mode in stack):
            stack = [mode for mode in stack if mode is not self]
            if present:
                stack.insert(int(bool(stack) and stack[0] is private.default_device_mode()), self)
            private.set_mode_stack(stack)


def hide(mode: TraceMode, guard: Guard, place: Callable[[], None]) -> None:
    """Keep the mode from the two parts of torch that would give other results with it: attention and the compiler."""

    def built(args: tuple[Any, ...], _: object, error: BaseException | None) -> None:
        if error is None:
            mode.lift_around(args[0])

    def imported(module: ModuleType) -> None:
        guard.wrap(private.compile_context(module), "__init__", after=built)

    mode.on_move = place
    guard.passing.add(mode.before_op)
    guard.patches.set(torch.overrides, "has_torch_function", has_torch_function)
    guard.patches.after_import(private.COMPILER_MODULE, imported)


def hide_from_existing(mode: TraceMode) -> None:
    compiler = sys.modules.get(private.COMPILER_MODULE)
    if compiler is not None and private.compile_was_used(compiler):
        for context in names.instances_of(private.compile_context(compiler)):
            mode.lift_around(context)


def _caller(frame: FrameType | None) -> FrameType | None:
    """An op written in Python reaches the mode through two frames that it would not have otherwise."""
    if frame is not None and frame.f_code.co_name == tracebacks.REDISPATCH:
        frame = frame.f_back and frame.f_back.f_back
    while frame is not None and sites.is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def has_torch_function(arguments: Any) -> bool:
    """Answers as if our mode were absent. Attention layers would else leave their fast path, and give other bits."""
    if is_compiling():
        return _has_torch_function(arguments)
    stack = private.mode_stack()
    if not stack or not all(isinstance(mode, TraceMode) for mode in stack):
        return _has_torch_function(arguments)
    private.set_mode_stack([])
    try:
        return _has_torch_function(arguments)
    finally:
        private.set_mode_stack(stack)


private.script_like(has_torch_function, _has_torch_function)
private.never_compile(has_torch_function, callees=True)
