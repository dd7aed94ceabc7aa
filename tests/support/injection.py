"""Find the functions of the observer that a script reaches, and make any one of them fail."""

import collections
import ctypes
import gc
import os
import sys
from types import FunctionType
from typing import NamedTuple

import gradwhy

OBSERVER_FOLDER = os.path.join(os.path.dirname(gradwhy.__file__), "observe", "")
GUARD = "Guard.run"
MESSAGE = "injected"
_fork_unnoticed = ctypes.PyDLL(None).fork  # after `os.fork` the observer would take the branch for a new worker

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


class Branches:
    """One run that forks at each point. The branch fails there, so what came before is not run again for each."""

    def __init__(self, good_calls, only_once):
        """A bug strikes again while the failure is being handled, except at the points in `only_once`."""
        self._good_calls, self._only_once = dict(good_calls), only_once
        self._inherited = _our_functions()  # which the harness hides from the collector
        self.point = None  # at which this process has failed

    def begin(self, _):
        sys.setprofile(_apart["failing_if"](self._is_due))  # Python takes it off when it raises

    def _is_due(self, frame):
        point = _point(frame)
        if point not in self._good_calls or not _is_guarded(frame):
            return False
        self._good_calls[point] -= 1
        if self._good_calls[point] >= 0:
            return False
        del self._good_calls[point]
        code = frame.f_code
        functions = [item for item in gc.get_referrers(code) if isinstance(item, FunctionType)]
        functions += [function for function in self._inherited if function.__code__ is code]
        if branch := _fork_unnoticed():
            os.waitpid(branch, 0)
            return False
        self.point = point
        for function in functions if point not in self._only_once else ():
            function.__code__ = _apart["fail"].__code__.replace(co_freevars=code.co_freevars)
        return True


def _our_functions():
    gc.unfreeze()
    functions = (item for item in gc.get_objects() if type(item) is FunctionType)
    return [function for function in functions if function.__code__.co_filename.startswith(OBSERVER_FOLDER)]
