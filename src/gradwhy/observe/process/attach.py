"""Start observing in a process that `gradwhy run` launched, as soon as it imports a framework."""

import atexit
import contextlib
import functools
import io
import os
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import wrapt

from gradwhy.errors import UnsupportedError
from gradwhy.launch.options import CRASH_SUFFIX, Options, from_environment
from gradwhy.observe import PACKAGES, load
from gradwhy.observe.process import children

if TYPE_CHECKING:
    from gradwhy.evidence import RunEnding

NUMPY_PIN = "mxnet cannot be imported beside numpy {}: `pip install 'numpy<1.24'`"

attached = False  # `gradwhy run` will report on this process
_options = Options()  # a fork that becomes a trial gets others
_on_trial: list[Callable[[], None]] = []
_crashes: dict[int, "RunEnding"] = {}  # by process, as a fork inherits them


def attach() -> None:
    global attached, _options
    _options = from_environment()

    def imported(package: str, _: ModuleType) -> None:
        try:
            _observe(package)
        except UnsupportedError as error:
            _report(unsupported=[str(error)])
        except Exception as error:
            _report(failures=[f"could not start: {error!r}"])

    for module, package in PACKAGES.items():
        wrapt.register_post_import_hook(functools.partial(imported, package), module)
    wrapt.register_post_import_hook(_notice_workers_errors, "multiprocessing.process")
    atexit.register(_explain_failed_import)
    atexit.register(lambda: _note_crash(_uncaught()))
    children.follow()
    attached = True
    if _options.trial is not None or _options.is_server:
        from gradwhy.sandbox import trackers

        trackers.switch_off(lambda: _options.folder_path)
    _follow_options()


def begin_trial() -> None:
    """In a fork of the server, which has been observing since it imported the framework."""
    global _options
    _options = from_environment()
    _follow_options()
    for begin in _on_trial:
        begin()


def _follow_options() -> None:
    if _options.trial is not None or _options.is_server:
        from gradwhy.sandbox import edited, redirect, seeds

        redirect.to(_options.redirect)
        edited.use(_options.edited)
        seeds.fix()
    if _options.steps is not None:
        _prepare_to_be_killed()


def _prepare_to_be_killed() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    if any("resource_tracker import main" in word for word in sys.orig_argv):
        warnings.filterwarnings("ignore", "resource_tracker: There appear to be")  # the leak is ours, and it mends it


def _uncaught() -> BaseException | None:
    return getattr(sys, "last_value", None)


def _notice_workers_errors(module: ModuleType) -> None:
    """multiprocessing catches and prints a worker's exception itself."""
    bootstrap = module.BaseProcess._bootstrap

    @functools.wraps(bootstrap)
    def bootstrap_and_notice(process: Any, *args: Any, **kwargs: Any) -> Any:
        run = process.run

        def run_and_notice() -> None:
            del process.run
            try:
                run()
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
                _note_crash(error)
                raise

        process.run = run_and_notice
        return bootstrap(process, *args, **kwargs)

    module.BaseProcess._bootstrap = bootstrap_and_notice


def _note_crash(error: BaseException | None) -> None:
    """In a file of its own too: a launcher, or a script that fails on an import, has no evidence to put it in."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return
    with contextlib.suppress(Exception):
        import msgspec

        from gradwhy.observe.process import endings
        from gradwhy.observe.source import sites

        sites.claim(_options.user_package)
        crash = _crashes[os.getpid()] = endings.of(error)
        (_options.folder_path / f"{os.getpid()}{CRASH_SUFFIX}").write_bytes(msgspec.msgpack.encode(crash))


def _explain_failed_import() -> None:
    """A package that fails half way leaves its first modules behind."""
    if "mxnet.base" in sys.modules and "mxnet" not in sys.modules and "numpy" in sys.modules:
        version = sys.modules["numpy"].__version__
        if tuple(map(int, version.split(".")[:2])) >= (1, 24):
            _report(unsupported=[NUMPY_PIN.format(version)])


def _observe(package: str) -> None:
    import msgspec

    from gradwhy.evidence.trials import Change
    from gradwhy.observe.hooks import tracebacks
    from gradwhy.observe.process import endings
    from gradwhy.observe.recording.recorder import Recorder
    from gradwhy.observe.source import sites

    def stop_job() -> NoReturn:
        from gradwhy.launch import job

        job.stop_here(_options, recorder.evidence.ranks, recorder.evidence.job)

    sites.claim(_options.user_package)
    framework = load(package)
    recorder = Recorder(_options, on_limit=stop_job)
    observer = framework.observe(recorder)
    tracebacks.clean_uncaught()

    def begin() -> None:
        recorder.options = _options
        framework.begin_trial(observer, msgspec.convert(_options.trial, Change))

    begin() if _options.trial is not None else _on_trial.append(begin)

    def finish() -> None:
        observer.stop()
        recorder.finish(endings.note(recorder.evidence, _crashes.get(os.getpid()) or endings.of(_uncaught())))

    leave = os._exit

    @functools.wraps(leave)
    def finish_and_leave(status: int) -> NoReturn:
        """A forked worker ends this way, and runs no exit handler."""
        try:
            if recorder.has_own_file and recorder.evidence.ending == "running":
                finish()
        finally:
            leave(status)

    def finishing_first(execute: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
        @functools.wraps(execute)
        def finish_and_execute(path: Any, *args: Any, **kwargs: Any) -> NoReturn:
            # `execvp` tries every folder of PATH.
            replacing = recorder.has_own_file and (isinstance(path, int) or os.access(path, os.X_OK))
            if replacing:
                observer.stop()
                recorder.finish("replaced")
            try:
                execute(path, *args, **kwargs)
            except BaseException as error:
                if replacing:
                    recorder.resume()
                    framework.join(observer)
                tracebacks.drop_our_frames(error)
                raise

        return finish_and_execute

    atexit.register(finish)
    os._exit = finish_and_leave
    os.execv, os.execve = finishing_first(os.execv), finishing_first(os.execve)  # the rest of the family calls these


def _report(**facts: Any) -> None:
    from gradwhy import store
    from gradwhy.evidence import Evidence

    try:
        writer = store.Writer(_options.folder_path / f"{os.getpid()}-failed{store.SUFFIX}", "", os.getpid(), {})
        writer.write(store.encode(Evidence(**facts)), {})
    except Exception:
        return  # nowhere is left to say so, and training must go on
