"""The command's side of the trials: start them, look at them, stop them, and read what they recorded."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec
import psutil

from gradwhy.errors import InputError
from gradwhy.evidence.trials import Change
from gradwhy.launch.options import VARIABLE, Options, with_boot_folder
from gradwhy.launch.supervisor import Exit
from gradwhy.runs import record
from gradwhy.runs.reading import Recording
from gradwhy.trials import folders
from gradwhy.trials.folders import Folder

SHOWN_BYTES = 4000  # of a failed trial's output
CLOSING_S = 20.0


class Running:
    def __init__(self, change: Change, options: Options, server: subprocess.Popen[str]) -> None:
        self.change, self.options, self._server = change, options, server
        self.folder = Folder(options.folder_path.parent)
        self.was_stopped = self.had_company = False

    @property
    def is_done(self) -> bool:
        return self._server.poll() is not None or self.folder.done.exists()

    def stop(self) -> None:
        self.was_stopped = True
        self.folder.stop.touch()

    def so_far(self) -> Recording:
        return record.so_far(self.options)

    def collect(self) -> Recording:
        has_ended = self.folder.done.exists()
        end = Exit(*json.loads(self.folder.done.read_text())) if has_ended else Exit(0, self._server.poll() or 0)
        recording = record.collect(self.options, end)
        for evidence, _ in recording.processes if self.was_stopped and not end.status else ():
            if evidence.ending == "killed":
                evidence.ending, evidence.run = "stopped", None
        output = self.folder.output if self.folder.output.exists() else self.folder.path.with_name("server") / "output"
        with output.open("rb") as file:
            file.seek(max(output.stat().st_size - SHOWN_BYTES, 0))
            return recording._replace(output=file.read().decode(errors="replace"))


class Pool(contextlib.AbstractContextManager["Pool"]):
    """On leaving it, no process and no file of any trial is left."""

    def __init__(self, command: list[str], options: Options, threads: int) -> None:
        self._command, self._options, self._threads = command, options, threads
        self._root = options.folder_path
        self._own = Folder(self._root / "server")
        self._servers: list[subprocess.Popen[str]] = []
        self._trials: list[Running] = []

    def __enter__(self) -> "Pool":
        try:
            self._root.mkdir(0o700)
            self._own.results.mkdir(parents=True)
        except OSError as error:
            raise InputError(f"cannot write in {self._root.parent}: {error.strerror}; set TMPDIR") from None
        return self

    def start(self, change: Change, steps: int, sources: Mapping[str, bytes]) -> Running:
        """`sources` stand in for the files of those names."""
        folder = Folder(self._root / str(len(self._trials)))
        folder.results.mkdir(parents=True)
        edited = {path: str(folder.results / f"{number}.source") for number, path in enumerate(sources)}
        for path, copy in edited.items():
            Path(copy).write_bytes(sources[path])
        options = self._options._replace(
            edited=edited,
            run=os.urandom(16).hex(),
            folder=str(folder.results),
            steps=steps,
            trial=msgspec.to_builtins(change),
        )
        if not self._servers or sys.platform != "linux":
            self._servers.append(self._start_server())
        self._trials.append(Running(change, options, server := self._servers[-1]))
        with contextlib.suppress(OSError):  # it has died, which the trial will show
            print(json.dumps(options._asdict()), file=server.stdin, flush=True)
        return self._trials[-1]

    def _start_server(self) -> subprocess.Popen[str]:
        own, pipe = self._own, subprocess.PIPE
        options = self._options._replace(folder=str(own.results), redirect=str(own.path), is_server=True)
        variables = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": str(self._threads), **os.environ}
        variables["PYTHONPATH"] = with_boot_folder(os.environ.get("PYTHONPATH"))
        variables |= {VARIABLE: json.dumps(options._asdict()), "TORCHDYNAMO_DISABLE": "1", "MPLBACKEND": "agg"}
        line = [sys.executable, "-P", "-m", "gradwhy.trials.server", str(own.path), str(os.getpid()), *self._command]
        with own.output.open("ab") as file:  # in a session of its own, which Ctrl-C does not reach
            return subprocess.Popen(
                line, env=variables, text=True, start_new_session=True, stdin=pipe, stdout=file, stderr=file
            )

    def memory(self) -> int:
        """Of the trials that are running, in bytes."""
        total = 0
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self._servers[-1].pid).children(recursive=True):
                total += process.memory_info().rss
        return total

    def __exit__(self, *_: object) -> None:
        for trial in (trial for trial in self._trials if not trial.is_done):
            trial.stop()
        for server in self._servers:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                server.communicate(timeout=CLOSING_S)
            server.kill()
            server.wait()
        folders.remove(self._root)
