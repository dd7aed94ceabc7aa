"""Pause Python's garbage collector while gradwhy goes through all the weights or a whole graph.

The lists that this makes are gone a moment later. Yet they count as growth, and each time that the heap has grown by a
quarter, the collector walks all of it, with the framework's 300,000 objects.
"""

import functools
import gc
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_is_paused = False


def paused(action: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(action)
    def while_paused(*args: P.args, **kwargs: P.kwargs) -> R:
        global _is_paused
        if not gc.isenabled():
            return action(*args, **kwargs)
        try:
            _is_paused = True
            gc.disable()
            return action(*args, **kwargs)
        finally:
            _resume()

    return while_paused


def _resume() -> None:
    global _is_paused
    if _is_paused:
        gc.enable()
        _is_paused = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)  # another thread may fork in that moment
