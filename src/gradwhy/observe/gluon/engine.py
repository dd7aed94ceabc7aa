"""Learn whether the op that makes an array has failed, and leave its error where it is.

The engine raises an op's error once, to whoever first waits for the result, and that has to be the user's own line. It
skips an op whose input has failed, and then discards it like any other. So we queue one, and see whether it ran.
"""

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from mxnet import base

_CPU = (ctypes.c_int32 * 2)(1, 0)
_AT_ONCE = ctypes.c_int(4)  # `FnProperty::kAsync`: in the caller's thread if the array is ready, and never in a bulk

# Both callbacks are built-in methods. Ctrl-C could strike in Python code, and C would swallow it.
_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
_DISCARD = ctypes.CFUNCTYPE(None, ctypes.py_object)(type(threading.Lock()).release)
_queued: list[object] = []  # kept alive for the engine, even if Ctrl-C ends the wait

# A fork has two guards, and neither can do the other's work.
# It joins the engine's threads while it holds the GIL, for which one of them would be waiting in a callback. So it
# waits for every `has_failed`, traced or not, however long that takes.
_asking = threading.RLock()
# The engine also loses an op that is queued while it stops for a fork, and we would wait for its result for ever. So
# it waits for the user's traced ops too. Those run side by side and may need each other, so they cannot share a lock.
_entrance = threading.RLock()
_inside: set[int] = set()  # threads
LONGEST_WAIT_S = 5  # an op of theirs may in turn be waiting for one that is held up at the entrance


@contextlib.contextmanager
def no_fork() -> Iterator[None]:
    """For queueing an op and reading its result. Any number of threads can be in here."""
    with _entrance:
        _inside.add(threading.get_ident())
    try:
        yield
    finally:
        _inside.discard(threading.get_ident())


def _before_fork() -> None:
    _entrance.acquire()
    deadline = time.monotonic() + LONGEST_WAIT_S
    while _inside - {threading.get_ident()} and time.monotonic() < deadline:
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):  # the later ones run first
    os.register_at_fork(before=_asking.acquire, after_in_parent=_asking.release, after_in_child=_asking.release)
    os.register_at_fork(before=_before_fork, after_in_parent=_entrance.release, after_in_child=_entrance.release)
    os.register_at_fork(after_in_child=_inside.clear)


def has_failed(array: Any) -> bool:
    """Waits until it is known."""
    calls: dict[int, int] = {}
    discarded = threading.Lock()
    discarded.acquire()
    op, reads = (_Run(calls.__setitem__), ctypes.py_object(discarded), _DISCARD), ctypes.byref(array.handle)
    with _asking:
        _queued.append(op)
        base.check_call(base._LIB.MXEnginePushSyncND(*op, _CPU, reads, 1, None, 0, ctypes.byref(_AT_ONCE), 0, None))
        discarded.acquire()
        _queued.pop()
    return not calls
