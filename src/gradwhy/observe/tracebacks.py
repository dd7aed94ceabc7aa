"""Keep our frames out of the user's tracebacks and warnings."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

from gradwhy.observe import sites

REDISPATCH = "handle_torch_function"

_stand_ins: dict[tuple[str, int], CodeType] = {}
_CALL = compile("lambda function, args, kwargs: function(*args, **kwargs)", "", "eval").co_consts[0]


def call_as(caller: FrameType | None, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call from a frame with the caller's file, line and globals, so that a warning is filed under the caller."""
    if caller is None or sys.gettrace() is not None:  # a debugger would stop at the caller's breakpoint again
        return function(*args, **kwargs)
    key = (caller.f_code.co_filename, caller.f_lineno or 1)
    code = _stand_ins.get(key)
    if code is None:
        code = _stand_ins[key] = _CALL.replace(co_filename=key[0], co_firstlineno=key[1], co_name=sites.STAND_IN)
    return FunctionType(code, caller.f_globals)(function, args, kwargs)


def _is_ours(entry: TracebackType) -> bool:
    code = entry.tb_frame.f_code
    return code.co_name == sites.STAND_IN or sites.kind_of(code.co_filename) == sites.OURS


def drop_our_frames(error: BaseException) -> None:
    """For an `except` block that ends in a bare `raise`, which adds no frame of its own."""
    entry = error.__traceback__
    while entry is not None and _is_ours(entry):
        entry = entry.tb_next
    error.__traceback__ = entry


def _entries(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def raised_by_user(error: BaseException) -> bool:
    """We call none of the user's code, so a frame of theirs below ours is a signal handler."""
    codes = (entry.tb_frame.f_code for entry in _entries(error))
    return any(sites.kind_of(code.co_filename) == sites.USER and code.co_name != sites.STAND_IN for code in codes)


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
    for entry in _entries(error):
        if _is_ours(entry):
            continue
        if len(kept) > 1 and kept[-1].tb_frame.f_code.co_name == REDISPATCH:
            if kept[-2].tb_frame.f_code is entry.tb_frame.f_code:
                del kept[-2:]
        kept.append(entry)
    following = None
    for entry in reversed(kept):
        entry.tb_next, following = following, entry
    error.__traceback__ = following
