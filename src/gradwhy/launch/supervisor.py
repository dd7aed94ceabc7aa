"""Run the user's command in a real Python process, and stand in for that process towards the outside."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from gradwhy.errors import InputError
from gradwhy.launch.options import VARIABLE, Options, with_boot_folder

if TYPE_CHECKING:
    from gradwhy.launch.job import Job

POLL_INTERVAL_S = 1.0
LIMIT_INTERVAL_S = 0.01
_CAN_FORK = hasattr(os, "fork")
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Exit(NamedTuple):
    pid: int
    status: int  # negative for a signal
    survivors: tuple[int, ...] = ()  # processes that `--steps` was not allowed to end


def run(command: list[str], options: Options, report: Callable[[Exit], None], poll: Callable[[], bool]) -> int:
    """Returns the exit status, which is negative for a signal. It takes over this process's signals and children.

    Even if this process is killed, `report` is called, and then the run's folder is removed. `poll` is called while
    the command runs, and may ask for it to be interrupted.
    """
    environment = {**os.environ, "PYTHONPATH": with_boot_folder(os.environ.get("PYTHONPATH"))}
    environment[VARIABLE] = json.dumps(options._asdict())
    if options.eager:
        environment["TORCHDYNAMO_DISABLE"] = "1"
    early: list[int] = []  # signals that come before there is a child to take them
    _handle_signals(lambda number, _: early.append(number))
    folder, job = options.folder_path, None
    if options.steps is not None:
        from gradwhy.launch.job import Job  # psutil is slow to import

        job = Job(options)
    cleanup = _CleanupProcess(folder, report, job) if _CAN_FORK else None
    try:
        try:
            folder.mkdir(0o700)
        except OSError as error:
            raise InputError(f"cannot write in {folder.parent}: {error.strerror}; set TMPDIR") from None
        if job:
            job.marks.mkdir()
        introduce = cleanup.introduce_child if cleanup else None
        child = subprocess.Popen([sys.executable, *command], env=environment, close_fds=False, preexec_fn=introduce)
        with _signals_passed_to(child, early) as detector:
            done = threading.Event()
            poller = threading.Thread(target=_poll_until, args=(done, poll, child), daemon=True)
            poller.start()
            end = _wait_for_limit(child, job, cleanup, detector) if job else Exit(child.pid, child.wait())
            if cleanup:
                cleanup.tell(str(end.status))
            done.set()
            poller.join()
        report(end)
        if cleanup:
            cleanup.tell(cleanup.REPORTED)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if cleanup:
            cleanup.stop()
    return end.status


def _wait_for_limit(child: subprocess.Popen[bytes], job: "Job", *helpers: "_Helper | None") -> Exit:
    job.begin(child.pid, spared=[helper.pid for helper in helpers if helper])
    while child.poll() is None and not job.is_over():
        job.follow()
        time.sleep(LIMIT_INTERVAL_S)
    status = child.returncode or 0  # our own kill is no failure of the script's
    survivors = job.close()
    child.wait()
    return Exit(child.pid, status, tuple(survivors))


def _interrupt(child: subprocess.Popen[bytes]) -> None:
    """Those that Ctrl-C would reach. A launcher that has put its ranks in groups of their own passes it on."""
    import psutil  # slow to import

    if not _CAN_FORK:
        os.kill(0, signal.CTRL_C_EVENT)  # type: ignore[attr-defined]
        return
    # A shell starts a background job with Ctrl-C ignored, and the script inherits that.
    number = signal.SIGTERM if signal.getsignal(signal.SIGINT) is signal.SIG_IGN else signal.SIGINT
    for pid in [child.pid, *(each.pid for each in psutil.Process(child.pid).children(recursive=True))]:
        with contextlib.suppress(OSError):
            if pid == child.pid or os.getpgid(pid) == os.getpgrp():
                os.kill(pid, number)


def _poll_until(done: threading.Event, poll: Callable[[], bool], child: subprocess.Popen[bytes]) -> None:
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # or the main thread's wait would sleep through them
    while not done.is_set():
        with contextlib.suppress(Exception):  # the final report will meet the same error, and say so
            if poll() and child.returncode is None:
                _interrupt(child)
        done.wait(POLL_INTERVAL_S)


def _handle_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    for number in _SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, handler)


@contextlib.contextmanager
def _signals_passed_to(child: subprocess.Popen[bytes], early: list[int]) -> Iterator["_SignalDetector | None"]:
    """A signal to our whole process group, such as Ctrl-C, reaches the child by itself and must not come twice."""
    if not _CAN_FORK:  # Windows sends Ctrl-C and Ctrl-Break to every process of the console
        yield None
        return
    detector = _SignalDetector()

    def forward(number: int, _: FrameType | None) -> None:
        if child.returncode is None and not detector.also_got(number):
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, number)

    _handle_signals(forward)
    for number in early:
        forward(number, None)
    try:
        yield detector
    finally:
        detector.stop()


class _Helper:
    """A fork of this process that takes none of the signals, and reads from a pipe until this process is gone."""

    def __init__(self, serve: Callable[[int], None]) -> None:
        inbox, self._pipe = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*_SIGNALS, signal.SIGTTOU])
        self.pid = os.fork()
        if not self.pid:
            try:
                os.close(self._pipe)
                serve(inbox)
            finally:
                os._exit(0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(inbox)

    def stop(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


class _SignalDetector(_Helper):
    """Stays in our process group: a signal that it got too was sent to the group."""

    def __init__(self) -> None:
        self._answers, self._reply = os.pipe()
        super().__init__(self._serve)
        os.close(self._reply)

    def _serve(self, inbox: int) -> None:
        while question := os.read(inbox, 1):
            got = question[0] in signal.sigpending()
            if got:
                signal.sigwait([question[0]])
            os.write(self._reply, bytes([got]))

    def also_got(self, number: int) -> bool:
        try:
            os.write(self._pipe, bytes([number]))
            return os.read(self._answers, 1) == b"\1"
        except OSError:
            return False


class _CleanupProcess(_Helper):
    """Leaves our process group, to outlive a SIGKILL to it or to us, and then does what we had still to do."""

    REPORTED = "reported"  # comes after the child's id and its exit status

    def __init__(self, folder: Path, report: Callable[[Exit], None], job: "Job | None") -> None:
        self._folder, self._report, self._job = folder, report, job
        super().__init__(self._serve)
        os.setpgid(self.pid, self.pid)

    def introduce_child(self) -> None:
        """Runs in the child, so that there is no moment at which it exists and is unknown."""
        self.tell(str(os.getpid()))

    def tell(self, news: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._pipe, f"{news}\n".encode())

    def _serve(self, inbox: int) -> None:
        with open(inbox) as file:
            news = file.read().split()
        try:
            if len(news) == 1:
                self._kill(int(news[0]))
                news.append(str(-signal.SIGKILL))
            if news and self.REPORTED not in news:
                self._report(Exit(int(news[0]), int(news[1])))
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _kill(self, child: int) -> None:
        if self._job:
            self._job.begin(child)
            self._job.close()  # or a process at the limit would stay suspended for ever
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)


def die_by(number: int) -> int:
    """End as the child did, so that a shell or a scheduler sees the same signal."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the child's core dump is the one that matters
    with contextlib.suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number
