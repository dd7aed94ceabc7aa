"""Run the user's command in a real Python process, and stand in for that process towards the outside."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import NoReturn

from gradwhy.options import Options

POLL_INTERVAL_S = 1.0
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


def run(arguments: list[str], options: Options, poll: Callable[[], None], orphaned: Callable[[], object]) -> int:
    """Returns the exit status, which is negative for a signal. `orphaned` runs if this process is killed first."""
    boot = str(Path(__file__).with_name("_boot"))
    search_path = os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path, **options.to_environment()}
    child = subprocess.Popen([sys.executable, *arguments], env=environment, close_fds=False)
    with _signals_passed_to(child, orphaned):
        done = threading.Event()
        poller = threading.Thread(target=_poll_until, args=(done, poll), daemon=True)
        poller.start()
        status = child.wait()
        done.set()
        poller.join()
    return status


def _poll_until(done: threading.Event, poll: Callable[[], None]) -> None:
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # or the main thread's wait would sleep through them
    while not done.wait(POLL_INTERVAL_S):
        with contextlib.suppress(Exception):  # the final report will meet the same error, and say so
            poll()


@contextlib.contextmanager
def _signals_passed_to(child: subprocess.Popen[bytes], orphaned: Callable[[], object]) -> Iterator[None]:
    """A signal to our whole process group, such as Ctrl-C, reaches the child by itself and must not come twice."""
    if not hasattr(os, "fork"):  # Windows sends Ctrl-C to every process of the console
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        yield
        return
    witness = _Witness(child.pid, orphaned)

    def forward(number: int, _: FrameType | None) -> None:
        if child.returncode is None and not witness.also_got(number):
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, number)

    for number in _SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, forward)
    try:
        yield
    finally:
        witness.dismiss()


class _Witness:
    """An idle process in our group. A signal that it got too was sent to the group, and it outlives a SIGKILL to us."""

    def __init__(self, child: int, orphaned: Callable[[], object]) -> None:
        questions, self._ask = os.pipe()
        self._answers, reply = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        self._pid = os.fork()
        if not self._pid:
            os.close(self._ask)
            self._serve(questions, reply, child, orphaned)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(questions)
        os.close(reply)

    @staticmethod
    def _serve(questions: int, reply: int, child: int, orphaned: Callable[[], object]) -> NoReturn:
        try:
            while question := os.read(questions, 1):
                got = question[0] in signal.sigpending()
                if got:
                    signal.sigwait([question[0]])
                os.write(reply, bytes([got]))
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
            orphaned()
        finally:
            os._exit(0)

    def also_got(self, number: int) -> bool:
        try:
            os.write(self._ask, bytes([number]))
            return os.read(self._answers, 1) == b"\1"
        except OSError:
            return False

    def dismiss(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


def die_by(number: int) -> int:
    """End as the child did, so that a shell or a scheduler sees the same signal."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the child's core dump is the one that matters
    with contextlib.suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number
