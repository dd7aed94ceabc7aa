"""Start the script of one trial, inside its sandbox."""

import atexit
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from typing import NoReturn

import psutil

from gradwhy.launch.options import VARIABLE, Options
from gradwhy.observe.process import attach
from gradwhy.sandbox import edited, landlock, overlay, redirect
from gradwhy.trials.folders import Folder


def start(command: list[str], options: Options, folder: Folder, in_fork: bool) -> psutil.Process:
    """`in_fork` says that this process has imported what the script will, and that a fork of it may go on."""
    if sys.platform != "linux":
        os.environ.update(_environment(options, folder, redirects=True))
        return psutil.Popen([sys.executable, *command], stdin=subprocess.DEVNULL)
    if pid := os.fork():
        return psutil.Process(pid)
    try:
        os.environ.update(_environment(options, folder, redirects=not _confine(folder)))
        if in_fork:
            _run_here(command)
        os.execv(sys.executable, [sys.executable, *command])
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _confine(folder: Folder) -> bool:
    """Returns whether the kernel sends the writes elsewhere, and does not only refuse them."""
    cwd = Path.cwd()
    covered = overlay.cover(folder.upper, folder.work, folder.results)
    if landlock.version():
        landlock.allow_writes_only_in(map(str, {*covered, folder.path, folder.results, overlay.SHARED_MEMORY}))
    return any(map(cwd.is_relative_to, covered))


def _environment(options: Options, folder: Folder, redirects: bool) -> dict[str, str]:
    found = {VARIABLE: json.dumps(options._replace(redirect=str(folder.path) if redirects else None)._asdict())}
    if redirects:
        folder.redirected.touch()
        (folder.path / "tmp").mkdir()
        found |= dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(folder.path / "tmp"))
    return found


def inherit(folder: Folder, server: Folder) -> None:
    """What the libraries wrote while they were imported, such as a folder for a cache."""
    redirect.to(None)
    if server.upper.exists():
        shutil.copytree(server.upper, folder.upper, symlinks=True)


def _run_here(command: list[str]) -> NoReturn:
    """As Python would, without the second that it takes to unload torch."""
    tempfile.tempdir, script = None, os.path.abspath(command[0])
    attach.begin_trial()
    sys.argv, sys.orig_argv = command, [sys.executable, *command]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main).update(__file__=script, __builtins__=sys.modules["builtins"])
    status = 0
    try:
        exec(compile(edited.read(script), script, "exec", dont_inherit=True), vars(main))
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else int(end.code is not None)
        if isinstance(end.code, str):
            print(end.code, file=sys.stderr)
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        sys.last_value, status = error, 1
        sys.excepthook(type(error), error, error.__traceback__)
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)
