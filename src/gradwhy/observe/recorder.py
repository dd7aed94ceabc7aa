"""Holds a process's evidence, keeps it on disk, and stands between our failures and the user's program."""

import os
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from gradwhy import store
from gradwhy.evidence import Evidence
from gradwhy.options import Options

WRITE_INTERVAL_S = 0.25
MAX_WRITING_SHARE = 0.005  # of the wall time


class Recorder:
    def __init__(self, options: Options, on_limit: Callable[[], None] | None = None) -> None:
        self.options = options
        self.evidence = Evidence()
        self._on_limit = on_limit
        self._reset_writer()
        os.register_at_fork(
            before=lambda: self._writing.acquire(),
            after_in_parent=lambda: self._writing.release(),
            after_in_child=self._after_fork,
        )

    def _reset_writer(self) -> None:
        self._writer: store.Writer | None = None
        self._written = b""
        self._writing = threading.RLock()
        self._done = threading.Event()

    def _after_fork(self) -> None:
        # Closing the parent's connection here would damage its file, so it stays open and unused.
        self._inherited = self._writer
        self._reset_writer()

    @property
    def writing(self) -> bool:
        return self._writer is not None or self.options.folder is None

    def fail(self, error: Exception) -> None:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        failure = f"{type(error).__name__}: {error}"[:200] + f" ({Path(frame.filename).name}:{frame.lineno})"
        if failure not in self.evidence.failures and len(self.evidence.failures) < 5:
            self.evidence.failures.append(failure)

    def blind(self, spot: str) -> None:
        if spot not in self.evidence.blind_spots:
            self.evidence.blind_spots.append(spot)

    def write(self) -> None:
        """Write now, and from now on at intervals. Only a process that shows a sign of training gets here."""
        if self.options.folder is None or self._done.is_set():
            return
        with self._writing:
            try:
                if self._writer is None:
                    self._writer = store.Writer(Path(self.options.folder, uuid.uuid4().hex + store.SUFFIX))
                    threading.Thread(target=self._keep_writing, name="gradwhy", daemon=True).start()
                record = store.encode(self.evidence)
                if record != self._written:
                    self._writer.write(record)
                    self._written = record
            except Exception as error:  # a full disk ends the recording, not the training
                self.fail(error)
                self._done.set()

    def _keep_writing(self) -> None:
        pause = WRITE_INTERVAL_S
        while not self._done.wait(pause):
            start = time.thread_time()
            self.write()
            pause = max(WRITE_INTERVAL_S, (time.thread_time() - start) / MAX_WRITING_SHARE)

    def reach_limit(self) -> None:
        self.finish("stopped")
        if self._on_limit:
            self._on_limit()

    def finish(self, ending: Literal["finished", "stopped", "raised"]) -> None:
        evidence = self.evidence
        evidence.ending = ending
        if evidence.time or evidence.parameters or evidence.failures:
            self.write()
        self._done.set()
        with self._writing:
            if self._writer is not None:
                self._writer.close()
