"""`--steps` ends a whole job: the script, and every process that it has started.

A process that reaches the limit leaves a mark and suspends itself, so that its parent sees nothing happen. The
supervisor then suspends all the others, and only then kills them: none can answer another's death by saving a model.
"""

import contextlib
import ctypes
import os
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NoReturn

import psutil

from gradwhy.launch.options import VARIABLE, Options

RANK_PATIENCE_S = 10.0  # for a rank that records nothing new: it may hang in a collective, or be on another machine
SIGNAL_PATIENCE_S = 5.0  # for a process to stop or to die
FOLLOW_INTERVAL_S = 1.0
_PR_SET_CHILD_SUBREAPER = 36
_MARKS = "limit"  # a folder within the run's
# Resource trackers run none of the user's code. They free shared memory when its users are gone, and exit.
_TRACKERS = ("multiprocessing.resource_tracker import main", "loky.backend.resource_tracker", "torch_shm_manager")


def stop_here(options: Options, ranks: int, group: str) -> NoReturn:
    """In a process at the limit, one of `ranks` in `group`. No `finally`, exit handler or other thread runs again."""
    try:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        mark = f"{os.getpid()}-{ranks}-{zlib.crc32(group.encode(errors='replace'))}"
        try:
            (options.folder_path / _MARKS / mark).touch()
        except OSError:  # the supervisor has gone
            _end_without_supervisor(options)
        else:
            while True:  # a shell's `fg` wakes it
                psutil.Process().suspend()
    finally:
        os._exit(0)


def _end_without_supervisor(options: Options) -> None:
    with open(__file__) as lock:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)  # or two ranks would suspend each other
        roots = _ancestors(os.getpid(), options)
        _end(lambda: roots)


class Job:
    """As the supervisor sees it. Made before the supervisor starts any process."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.marks = options.folder_path / _MARKS
        self._known: list[psutil.Process] = []
        self._script: int | None = None
        self._followed = 0.0
        self._progress: tuple[object, float] = None, 0.0
        # A shell that ran `exec` leaves us its children, and the first process of a container gets everyone's orphans.
        self._outsiders = {child.pid for child in psutil.Process().children()}
        self._has_other_children = bool(self._outsiders) or os.getpid() == 1
        if sys.platform == "linux":  # an orphan of the job then becomes our child, and stays in sight
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))

    def begin(self, script: int, spared: Iterable[int] = ()) -> None:
        self._outsiders.update(spared)
        self._script = script
        with contextlib.suppress(psutil.Error):
            self._known = [psutil.Process(script)]

    def follow(self) -> None:
        """Keep up with who is in it, for systems on which an orphan's descent is lost."""
        if time.monotonic() - self._followed >= FOLLOW_INTERVAL_S:
            self._followed = time.monotonic()
            self._known = _families([*self._known, *self._children()])
            for child in psutil.Process().children():
                if child.pid != self._script and child.pid not in self._outsiders:
                    with contextlib.suppress(psutil.Error):
                        child.wait(0)  # as init would have done for an orphan

    def is_over(self) -> bool:
        """A process is at the limit, and so are all the ranks that it trains with and that can still get there."""
        groups = Counter((int(ranks), group) for _, ranks, group in self._read_marks())
        if not groups:
            return False
        if any(count >= ranks for (ranks, _), count in groups.items()):
            return True
        with contextlib.suppress(OSError):  # a journal comes and goes while a rank writes
            written = {file.name: file.stat().st_mtime_ns for file in self.marks.parent.iterdir()}
            if written != self._progress[0]:
                self._progress = written, time.monotonic()
        return time.monotonic() - self._progress[1] > RANK_PATIENCE_S

    def close(self) -> list[int]:
        """End the job if any process is at the limit. Returns those that could not be ended."""
        with contextlib.suppress(OSError):
            self.marks.rmdir()  # only if it is empty; whoever comes later sees that nobody is left to tell
        if not self.marks.exists():
            return []
        return self.end()

    def end(self) -> list[int]:
        marked = [process for pid, _, _ in self._read_marks() for process in _ancestors(int(pid), self._options)]
        return _end(lambda: [*self._known, *marked, *self._children()])

    def _read_marks(self) -> list[list[str]]:
        return [mark.name.split("-") for mark in self.marks.glob("*")]

    def _children(self) -> list[psutil.Process]:
        children = [child for child in psutil.Process().children() if child.pid not in self._outsiders]
        return [child for child in children if not self._has_other_children or _was_started_by(child, self._options)]


def _was_started_by(process: psutil.Process, options: Options) -> bool:
    with contextlib.suppress(psutil.Error):
        return options.run in process.environ().get(VARIABLE, "")
    return False


def _ancestors(pid: int, options: Options) -> list[psutil.Process]:
    """A process and its ancestors, as far up as they are of this run."""
    found = []
    with contextlib.suppress(psutil.Error):
        process: psutil.Process | None = psutil.Process(pid)
        while process is not None and _was_started_by(process, options):
            found.append(process)
            process = process.parent()
    return found


def _families(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    """They and their descendants, oldest first. psutil knows a process from a later one with the same id."""
    found: dict[psutil.Process, float] = {}
    for root in roots:
        with contextlib.suppress(psutil.Error):
            for process in [] if root in found or not root.is_running() else [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    found[process] = process.create_time()
    return sorted(found, key=lambda process: (found[process], process.pid))


def _end(roots: Callable[[], list[psutil.Process]]) -> list[int]:
    frozen: list[psutil.Process] = []
    seen, refused = {psutil.Process()}, []
    while fresh := [process for process in _families([*frozen, *roots()]) if process not in seen]:
        seen.update(fresh)
        for process in fresh:
            try:
                process.suspend()
                frozen.append(process)
            except (psutil.AccessDenied, psutil.NoSuchProcess):
                refused.append(process)  # those that are dead are left out at the end
        _await(frozen, psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)  # a fork may have been under way
    trackers = [process for process in frozen if _is_resource_tracker(process)]
    # Children first: the system wakes a suspended process group that loses its parent.
    _kill([process for process in reversed(frozen) if process not in trackers])
    for tracker in trackers:
        with contextlib.suppress(psutil.Error):
            tracker.resume()
    _await(trackers)
    _kill(trackers)
    return [process.pid for process in refused if not _is_in(process, ())]


def _is_resource_tracker(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(name in word for word in process.cmdline() for name in _TRACKERS)
    return False


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    _await(processes)


def _await(processes: list[psutil.Process], *states: str) -> None:
    """Until each is dead, or in one of these states."""
    deadline = time.monotonic() + SIGNAL_PATIENCE_S
    while (processes := [p for p in processes if not _is_in(p, states)]) and time.monotonic() < deadline:
        time.sleep(0.002)


def _is_in(process: psutil.Process, states: tuple[str, ...]) -> bool:
    with contextlib.suppress(psutil.Error):
        return not process.is_running() or process.status() in (*states, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    return True
