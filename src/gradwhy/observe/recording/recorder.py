"""Holds a process's evidence and history, and keeps them on disk."""

import contextlib
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path

from gradwhy import outputs, store
from gradwhy.evidence import Ending, Evidence
from gradwhy.launch import liveness
from gradwhy.launch.options import Options
from gradwhy.observe.hooks import tracebacks
from gradwhy.observe.recording import folders
from gradwhy.observe.recording.trimming import trimmed
from gradwhy.store.buffer import Changes, Copy, HistoryBuffer
from gradwhy.text import masking

WRITE_INTERVAL_S = 1.0
MAX_WRITING_SHARE = 0.005  # of the wall time
MAX_QUEUE_BYTES = 32_000_000

_recorders: "weakref.WeakSet[Recorder]" = weakref.WeakSet()
_writing = threading.RLock()  # a fork waits for it, so that no child inherits a write in progress
_inherited: list[object] = []  # closing the parent's connections in a child would damage its files


class Recorder:
    def __init__(self, options: Options, on_limit: Callable[[], None] | None = None) -> None:
        self.options = options
        self.evidence = Evidence()
        self.buffer = HistoryBuffer(options.every, options.budget, on_disk=options.save is not None)
        self.on_fork: Callable[[], None] | None = None
        self.save_failed = False
        self._on_limit = on_limit
        self._begin()
        _recorders.add(self)

    def _begin(self) -> None:
        self.process = int.from_bytes(os.urandom(7))
        self._own_file: store.Writer | None = None
        self._saved_file: store.Writer | None = None
        self._thread: threading.Thread | None = None
        self._done = threading.Event()
        self._unsaved: list[Changes] = []  # outlasts a Ctrl-C in the middle of a write
        self._has_written = self._has_fallen_behind = False
        self._inherited_time: int | None = None

    def _after_fork(self) -> None:
        _inherited.extend([self._own_file, self._saved_file])
        finished = self._done.is_set()
        self._begin()
        self._inherited_time = self.evidence.time
        self.buffer.after_fork()
        if finished:
            self._done.set()
        if self.on_fork is not None:
            self.on_fork()

    @property
    def has_trained(self) -> bool:
        """An earlier run's file is not given up for a run that fails to start."""
        return self.evidence.steps > 0 or self.evidence.time > 1

    @property
    def writing(self) -> bool:
        if self.options.save is not None and self._saved_file is None and not self.save_failed:
            return False
        return self._thread is not None or (self.options.folder is None and self.options.save is None)

    @property
    def has_own_file(self) -> bool:
        return self._has_written and self.options.folder is not None

    def fail(self, error: Exception) -> None:
        places = [f" ({Path(at.filename).name}:{at.lineno})" for at in traceback.extract_tb(error.__traceback__)]
        failure = "".join([masking.text(f"{type(error).__name__}: {error}"[:1000])[:200], *places[-1:]])
        if failure not in self.evidence.failures and len(self.evidence.failures) < 5:
            self.evidence.failures.append(failure)

    def blind(self, spot: str) -> None:
        if spot not in self.evidence.blind_spots:
            self.evidence.blind_spots.append(spot)

    def announce(self, note: str) -> None:
        """Say it now, and again in the report. A warning would not do: the user's filters may make it an error."""
        if note not in self.evidence.notes:
            _say(note)
        self.note(note)

    def note(self, note: str) -> None:
        if note not in self.evidence.notes:
            self.evidence.notes.append(note)

    def add_copy(self, parameter: int, step: int, copy: Copy) -> None:
        if not self.save_failed:
            self.buffer.add_copy(parameter, step, copy)
            self.evidence.copy_stride = self.buffer.stride if self.buffer.stride > self.options.every else None
            if self.options.save is not None and self.buffer.size > min(self.options.budget // 2, MAX_QUEUE_BYTES):
                self.write()

    def write(self) -> None:
        """Write now, and from now on at intervals. Only a process that shows a sign of training gets here."""
        options = self.options
        if self._done.is_set() or (options.folder is None and options.save is None):
            return
        with _writing:
            self._has_written = True
            self.evidence.heartbeat = liveness.beat(self.evidence.heartbeat)
            if options.save is not None and not self.save_failed and self.has_trained:
                self._save(Path(options.save))
            if options.folder is not None:
                self._write_own_file(Path(options.folder, f"{self.process}{store.SUFFIX}"))
            if self._thread is None and self.evidence.ending == "running":
                thread = threading.Thread(target=self._keep_writing, args=[self._done], name="gradwhy", daemon=True)
                with contextlib.suppress(RuntimeError):  # no thread is to be had; then each backward writes
                    thread.start()
                    self._thread = thread

    def _save(self, path: Path) -> None:
        self._unsaved.append(self.buffer.take_changes())
        try:
            if self._saved_file is None:
                own = folders.own_file(path, self.options, self.process, self.evidence) if path.is_dir() else path
                self._saved_file = store.Writer(own, self.options.run, self.process, self.options.settings)
            while self._unsaved:
                self._saved_file.write(store.encode(trimmed(self.evidence)), self.buffer.figures(), self._unsaved[0])
                del self._unsaved[0]
        except Exception as error:  # a full disk ends the recording, not the training
            if tracebacks.raised_by_user(error):
                raise
            self.save_failed, self._unsaved = True, []
            self.announce(f"saving to {path} stopped at step {self.evidence.steps}: {error}")

    def _write_own_file(self, path: Path) -> None:
        """Evidence is written whole, so a write that succeeds makes up for all that failed."""
        behind = path.with_suffix(outputs.BEHIND_SUFFIX)
        try:
            self._own_file = self._own_file or store.Writer(path, self.options.run, self.process, self.options.settings)
            self._own_file.write(store.encode(self.evidence), self.buffer.figures())
            if self._has_fallen_behind:
                behind.unlink(missing_ok=True)
        except Exception as error:
            if tracebacks.raised_by_user(error):
                raise
            with contextlib.suppress(OSError):
                behind.touch()
            if not self._has_fallen_behind:
                self._has_fallen_behind = True
                _say(f"cannot write in {path.parent}, so the report may end at step {self.evidence.steps}: {error}")

    def _keep_writing(self, done: threading.Event) -> None:
        pause = WRITE_INTERVAL_S
        while not done.wait(pause):
            start = time.thread_time()
            self.write()
            pause = min(max(WRITE_INTERVAL_S, (time.thread_time() - start) / MAX_WRITING_SHARE), 5)

    def reach_limit(self) -> None:
        self.finish("stopped")
        if self._on_limit:
            self._on_limit()

    def finish(self, ending: Ending) -> None:
        evidence = self.evidence
        evidence.ending = ending
        idle_fork = evidence.time == self._inherited_time and not self._has_written  # all it knows is its parent's
        if (evidence.time or evidence.parameters or evidence.failures or evidence.unsupported) and not idle_fork:
            try:
                self.write()
            except Exception as error:
                if tracebacks.raised_by_user(error):
                    raise
                self.fail(error)
        self._done.set()
        with _writing:
            for file in filter(None, (self._own_file, self._saved_file)):
                file.close()
            self._own_file = self._saved_file = None
        if self._thread is not None:
            self._thread.join(1)
            self._thread = None

    def resume(self) -> None:
        self.evidence.ending = "running"
        self._done = threading.Event()


def _say(note: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"gradwhy: {note}", file=sys.stderr)


def _after_fork_in_child() -> None:
    global _writing
    _writing = threading.RLock()
    for recorder in list(_recorders):
        recorder._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _writing.acquire(),
        after_in_parent=lambda: _writing.release(),
        after_in_child=_after_fork_in_child,
    )
