"""Find the functions of the observer that a script reaches, and make any one of them fail."""

import collections
import gc
import os
import sys
from types import FunctionType
from typing import NamedTuple

import gradwhy

OBSERVER_FOLDER = os.path.join(os.path.dirname(gradwhy.__file__), "observe", "")
GUARD = "Guard.run"
MESSAGE = "injected"

# Compiled apart from this file, or the exception would count as one from the user's code, and be let through.
_SOURCE = f"""
def fail(*args, **kwargs):
    raise RuntimeError({MESSAGE!r})

def failing_if(is_due):
    return lambda frame, event, _: event == "call" and is_due(frame) and fail()
"""
_apart = {}
exec(compile(_SOURCE, "<string>", "exec"), _apart)


class Point(NamedTuple):
    file: str
    line: int
    name: str

    def __str__(self):
        return f"{os.path.basename(self.file)}:{self.line} {self.name}"


def _point(frame):
    code = frame.f_code
    return Point(code.co_filename, code.co_firstlineno, code.co_qualname)


def _is_guarded(frame):
    while frame := frame.f_back:
        if frame.f_code.co_qualname == GUARD:
            return True
    return False


class Census:
    """Give `count` to `sys.setprofile`."""

    def __init__(self):
        self.calls = collections.Counter()  # behind the guard
        self.hooks = set()  # called by the guard itself
        self.also_outside = set()

    def count(self, frame, event, _):
        code = frame.f_code
        if event != "call" or not code.co_filename.startswith(OBSERVER_FOLDER) or code.co_qualname.startswith("Guard."):
            return
        if code.co_name.startswith("<") and code.co_name != "<lambda>":
            return  # a comprehension is part of its function
        if not _is_guarded(frame):
            self.also_outside.add(_point(frame))
            return
        self.calls[_point(frame)] += 1
        if frame.f_back.f_code.co_qualname in (GUARD, "Guard._unseen"):
            self.hooks.add(_point(frame))


def fail_at(point, good_calls, for_good):
    """A bug strikes again when the failure is being handled, which `for_good` imitates."""
    remaining = iter(range(good_calls))

    def is_due(frame):
        code = frame.f_code
        if code.co_firstlineno != point.line or _point(frame) != point or not _is_guarded(frame):
            return False
        if next(remaining, None) is not None:
            return False
        gc.unfreeze()  # the harness hid all that the fork inherited
        referrers = gc.get_referrers(code) if for_good else ()
        gc.freeze()
        for function in referrers:
            if isinstance(function, FunctionType):
                function.__code__ = _apart["fail"].__code__.replace(co_freevars=code.co_freevars)
        return True

    sys.setprofile(_apart["failing_if"](is_due))  # Python takes it off when it raises
