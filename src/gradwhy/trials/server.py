"""The process that starts the trials: `python -m gradwhy.trials.server FOLDER CALLER COMMAND...`.

Each line of its input holds the options of one trial. That gets a *keeper*, a process that starts the script, ends all
that the script has started, and then says how it ended. It does so at once if the caller has gone.
"""

import contextlib
import gc
import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil

from gradwhy.launch.job import Job
from gradwhy.launch.options import Options
from gradwhy.launch.supervisor import LIMIT_INTERVAL_S, Exit
from gradwhy.sandbox import redirect
from gradwhy.trials import folders, imports, script
from gradwhy.trials.folders import Folder

PATIENCE_S = 1.5  # for a script to end its step after it was told to stop
FORKS = sys.platform == "linux"  # elsewhere a server keeps one trial itself


def serve(own: Folder, command: list[str], caller: psutil.Process) -> None:
    if FORKS and os.path.isfile(command[0]) and command[0].endswith(".py"):
        gc.disable()  # looking for garbage among what is being imported takes a fifth of the time
        imports.run_leading(Path(command[0]).resolve())
    in_fork = FORKS and imports.can_fork()
    if FORKS:
        gc.freeze()  # or each full collection in a trial walks the libraries' objects, and copies their pages
        gc.enable()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while line := sys.stdin.readline():
        if not FORKS or not os.fork():
            try:
                _keep(command, Options(**json.loads(line)), own, caller, in_fork)
            finally:
                os._exit(0)
    with contextlib.suppress(ChildProcessError, AttributeError):
        os.wait()  # for every keeper, as SIGCHLD is ignored
    if not _is_alive(caller):
        redirect.to(None)
        folders.remove(own.path.parent)
    os._exit(0)


def _keep(command: list[str], options: Options, server: Folder, caller: psutil.Process, in_fork: bool) -> None:
    folder, end = Folder(options.folder_path.parent), Exit(0, 1)
    if FORKS:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        script.inherit(folder, server)
        sys.stdin = open(os.devnull)  # noqa: SIM115, the old one may have read the next trial's line
        os.dup2(sys.stdin.fileno(), 0)
        for stream in (1, 2):
            os.dup2(os.open(folder.output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        job = Job(options)
        job.marks.mkdir()
        child = script.start(command, options, folder, in_fork and not imports.has_loaded(options.edited))
        job.begin(child.pid)
        status = _wait(child, job, folder, caller)
        end = Exit(child.pid, status, tuple(job.end()))
    finally:
        for path in (folder.upper, folder.work):
            folders.remove(path)
        (folder.path / "ending").write_text(json.dumps(end))
        (folder.path / "ending").replace(folder.done)


def _wait(child: psutil.Process, job: Job, folder: Folder, caller: psutil.Process) -> int:
    """Our own kill is no failure of the script's."""
    told = None
    while not job.is_over() and _is_alive(caller) and (told is None or time.monotonic() - told < PATIENCE_S):
        with contextlib.suppress(psutil.TimeoutExpired):
            return int(child.wait(0) or 0)
        told = told or (time.monotonic() if folder.stop.exists() else None)
        job.follow()
        time.sleep(LIMIT_INTERVAL_S)
    return 0


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


if __name__ == "__main__":
    serve(Folder(Path(sys.argv[1])), sys.argv[3:], psutil.Process(int(sys.argv[2])))
