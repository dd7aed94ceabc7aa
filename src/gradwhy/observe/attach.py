"""Start observing in a process that `gradwhy run` launched, as soon as it imports a framework."""

import atexit
import functools
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import wrapt

from gradwhy.observe import PACKAGES, load
from gradwhy.options import Options, from_environment

NUMPY_PIN = "mxnet cannot be imported beside numpy {}: `pip install 'numpy<1.24'`"


def attach() -> None:
    options = from_environment()

    def imported(package: str, _: ModuleType) -> None:
        try:
            _observe(package, options)
        except Exception as error:
            _report(options, failures=[f"could not start: {error!r}"])

    for module, package in PACKAGES.items():
        wrapt.register_post_import_hook(functools.partial(imported, package), module)
    atexit.register(_explain_failed_import, options)


def _explain_failed_import(options: Options) -> None:
    """A package that fails half way leaves its first modules behind."""
    if "mxnet.base" in sys.modules and "mxnet" not in sys.modules and "numpy" in sys.modules:
        version = sys.modules["numpy"].__version__
        if tuple(map(int, version.split(".")[:2])) >= (1, 24):
            _report(options, unsupported=[NUMPY_PIN.format(version)])


def _observe(package: str, options: Options) -> None:
    from gradwhy.observe import sites, tracebacks
    from gradwhy.observe.recorder import Recorder

    sites.claim(options.user_package)
    recorder = Recorder(options, on_limit=_end_process)
    observer = load(package).observe(recorder)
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


def _report(options: Options, **facts: Any) -> None:
    from gradwhy import store
    from gradwhy.evidence import Evidence

    try:
        writer = store.Writer(Path(options.folder or "", f"{os.getpid()}-failed{store.SUFFIX}"), "", os.getpid(), {})
        writer.write(store.encode(Evidence(**facts)), {})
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
