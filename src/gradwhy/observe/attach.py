"""Start observing in a process that `gradwhy run` launched, as soon as it imports a framework."""

import atexit
import functools
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import wrapt

from gradwhy.options import Options, from_environment


def attach() -> None:
    options = from_environment()

    def on_torch(_: ModuleType) -> None:
        try:
            _observe_torch(options)
        except Exception as error:
            _report_failure(Path(options.folder or ""), error)

    wrapt.register_post_import_hook(on_torch, "torch")


def _observe_torch(options: Options) -> None:
    from gradwhy.observe import sites, tracebacks
    from gradwhy.observe.recorder import Recorder
    from gradwhy.observe.torch import observe

    sites.claim(options.user_package)
    recorder = Recorder(options, on_limit=_end_process)
    observer = observe(recorder)
    tracebacks.clean_uncaught()

    def finish() -> None:
        observer.stop()
        recorder.finish("raised" if hasattr(sys, "last_value") else "finished")

    leave = os._exit

    @functools.wraps(leave)
    def finish_and_leave(status: int) -> NoReturn:
        """A forked worker ends this way, and runs no exit handler."""
        try:
            if recorder.has_own_file:
                finish()
        finally:
            leave(status)

    atexit.register(finish)
    os._exit = finish_and_leave


def _report_failure(folder: Path, error: Exception) -> None:
    from gradwhy import store
    from gradwhy.evidence import Evidence

    try:
        writer = store.Writer(folder / f"{os.getpid()}-failed{store.SUFFIX}", "", os.getpid(), {})
        writer.write(store.encode(Evidence(framework="torch", failures=[f"could not start: {error!r}"])), {})
    except Exception:
        return  # nowhere is left to say so, and training must go on


def _end_process() -> NoReturn:
    """Leave at once: a `finally` or an exit handler might save a barely trained model over a real one."""
    try:
        if workers := sys.modules.get("multiprocessing"):
            for child in workers.active_children():
                child.terminate()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)
