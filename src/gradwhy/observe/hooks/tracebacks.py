"""Keep our frames out of the user's tracebacks and warnings."""

import contextlib
import functools
import itertools
import signal
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

from gradwhy.observe.source import sites

REDISPATCH = "handle_torch_function"
MAX_STAND_INS = 10_000  # a program may compile new code for ever

# By the id of the caller's code, which is kept, and its offset. To hash code, or to find a line, takes long.
_stand_ins: dict[tuple[int, int], tuple[CodeType, CodeType]] = {}
_CALL = compile("lambda function, args, kwargs: function(*args, **kwargs)", "", "eval").co_consts[0]


def call_as(caller: FrameType | None, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call from a frame with the caller's file, line and globals, so that a warning is filed under the caller."""
    if caller is None or sys.gettrace() is not None:  # a debugger would stop at the caller's breakpoint again
        return function(*args, **kwargs)
    code, _ = _stand_ins.get((id(caller.f_code), caller.f_lasti)) or _new_stand_in(caller)
    return FunctionType(code, caller.f_globals)(function, args, kwargs)


def _new_stand_in(caller: FrameType) -> tuple[CodeType, CodeType]:
    if len(_stand_ins) >= MAX_STAND_INS:
        _stand_ins.clear()
    own = caller.f_code
    code = _CALL.replace(co_filename=own.co_filename, co_firstlineno=caller.f_lineno or 1, co_name=sites.STAND_IN)
    return _stand_ins.setdefault((id(own), caller.f_lasti), (code, own))


def is_ours(entry: TracebackType) -> bool:
    code = entry.tb_frame.f_code
    return code.co_name == sites.STAND_IN or sites.is_ours(code.co_filename)


def drop_our_frames(error: BaseException) -> None:
    """For an `except` block that ends in a bare `raise`, which adds no frame of its own."""
    error.__traceback__ = next(itertools.filterfalse(is_ours, entries(error)), None)


def entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next


def raised_by_user(error: BaseException) -> bool:
    """Whether a signal handler or a debugger interrupted us with it. All that we call ourselves is our own affair."""
    with contextlib.suppress(Exception):  # the bug that raised it may be met again here
        handlers = [_code_of(signal.getsignal(number)) for number in signal.valid_signals()]
        for caller, frame in itertools.pairwise(entry.tb_frame for entry in entries(error)):
            kind = sites.kind_of(frame.f_code.co_filename)
            if kind != sites.OURS and any(code is frame.f_code for code in handlers):
                return True
            if kind <= sites.LIBRARY and _was_handed(frame, caller):
                return True
    return False


def _was_handed(frame: FrameType, caller: FrameType) -> bool:
    """Python gives such a function the frame that it interrupts. That shows a handler that has taken itself off."""
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value[:3]]  # *args
    return any(value is caller for value in values)


def _code_of(handler: object) -> object:
    handler = handler.func if isinstance(handler, functools.partial) else handler
    return getattr(handler if hasattr(handler, "__code__") else type(handler).__call__, "__code__", None)


def clean_uncaught() -> None:
    """Torch calls a function twice when a mode is on. The first call is above us, out of reach until it is printed."""
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        seen: set[int] = set()
        link: BaseException | None = error
        while link is not None and id(link) not in seen:
            seen.add(id(link))
            _clean(link)
            link = link.__cause__ or link.__context__
        previous(kind, error, error.__traceback__)

    sys.excepthook = excepthook


def _clean(error: BaseException) -> None:
    kept: list[TracebackType] = []
    for entry in itertools.filterfalse(is_ours, entries(error)):
        if len(kept) > 1 and kept[-1].tb_frame.f_code.co_name == REDISPATCH:
            if kept[-2].tb_frame.f_code is entry.tb_frame.f_code:
                del kept[-2:]
        kept.append(entry)
    following = None
    for entry in reversed(kept):
        entry.tb_next, following = following, entry
    error.__traceback__ = following
