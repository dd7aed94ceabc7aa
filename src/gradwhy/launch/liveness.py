"""Whether the process that wrote a run file is still there."""

import contextlib
import functools
import hashlib
import os
import platform
import sys
import time
from pathlib import Path

from gradwhy.evidence.setup import Heartbeat

INTERVAL_S = 15.0
SILENCE_S = 120.0  # after which a process on another machine is taken to be dead


@functools.cache
def _machine() -> str:
    """Containers may share a name, and each has process ids of its own."""
    marks = [platform.node()]
    with contextlib.suppress(OSError):
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:16]


def beat(last: Heartbeat | None) -> Heartbeat:
    """The same one for a while, so that a file in which nothing else changes is seldom written."""
    bars = getattr(getattr(sys.modules.get("tqdm.std"), "tqdm", None), "_instances", None)
    is_fresh = last is not None and last.process == os.getpid() and abs(time.time() - last.time) < INTERVAL_S
    return Heartbeat(_machine(), os.getpid(), last.time if last and is_fresh else time.time(), bool(bars))


def is_alive(last: Heartbeat) -> bool:
    import psutil  # slow to import

    if last.machine != _machine():
        return time.time() - last.time < SILENCE_S
    with contextlib.suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(last.process)
        # A later process may have been given the same id.
        return bool(process.status() != psutil.STATUS_ZOMBIE and process.create_time() < last.time + INTERVAL_S)
    return False
