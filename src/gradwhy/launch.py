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
from typing import Protocol

from gradwhy.options import Options

POLL_INTERVAL_S = 1.0
_CAN_FORK = hasattr(os, "fork")
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Session(Protocol):
    def open(self) -> None: ...

    def poll(self) -> None: ...

    def report(self, failed: bool) -> None: ...

    def close(self) -> None: ...


def run(arguments: list[str], options: Options, session: Session) -> int:
    """Returns the exit status, which is negative for a signal. The session is reported and closed whatever happens."""
    boot = str(Path(__file__).with_name("_boot"))
    search_path = os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path, **options.to_environment()}
    early = _hold_signals()
    heir = _Heir(session) if _CAN_FORK else None
    try:
        session.open()
        command, introduce = [sys.executable, *arguments], heir.introduce_child if heir else None
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=introduce)
        with _signals_passed_to(child, early):
            done = threading.Event()
            poller = threading.Thread(target=_poll_until, args=(done, session.poll), daemon=True)
            poller.start()
            status = child.wait()
            if heir:
                heir.tell(_Heir.CHILD_ENDED)
            done.set()
            poller.join()
        session.report(failed=status > 0)
        if heir:
            heir.tell(_Heir.REPORTED)
    finally:
        session.close()
        if heir:
            heir.dismiss()
    return status


def _poll_until(done: threading.Event, poll: Callable[[], None]) -> None:
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # or the main thread's wait would sleep through them
    while not done.is_set():
        with contextlib.suppress(Exception):  # the final report will meet the same error, and say so
            poll()
        done.wait(POLL_INTERVAL_S)


def _handle_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    for number in _SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, handler)


def _hold_signals() -> list[int]:
    """Those that come before there is a child to take them."""
    held: list[int] = []
    _handle_signals(lambda number, _: held.append(number))
    return held


@contextlib.contextmanager
def _signals_passed_to(child: subprocess.Popen[bytes], early: list[int]) -> Iterator[None]:
    """A signal to our whole process group, such as Ctrl-C, reaches the child by itself and must not come twice."""
    if not _CAN_FORK:  # Windows sends Ctrl-C to every process of the console
        yield
        return
    witness = _Witness()

    def forward(number: int, _: FrameType | None) -> None:
        if child.returncode is None and not witness.also_got(number):
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, number)

    _handle_signals(forward)
    for number in early:
        forward(number, None)
    try:
        yield
    finally:
        witness.dismiss()


class _Helper:
    """A fork of this process that takes none of the signals, and reads from a pipe until this process is gone."""

    def __init__(self) -> None:
        inbox, self._pipe = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*_SIGNALS, signal.SIGTTOU])
        self._pid = os.fork()
        if not self._pid:
            try:
                os.close(self._pipe)
                self._serve(inbox)
            finally:
                os._exit(0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(inbox)

    def _serve(self, inbox: int) -> None:
        raise NotImplementedError

    def dismiss(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


class _Witness(_Helper):
    """Stays in our process group: a signal that it got too was sent to the group."""

    def __init__(self) -> None:
        self._answers, self._reply = os.pipe()
        super().__init__()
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


class _Heir(_Helper):
    """Leaves our process group, to outlive a SIGKILL to it or to us, and then does what we had still to do."""

    CHILD_ENDED, REPORTED = "ended", "reported"

    def __init__(self, session: Session) -> None:
        self._session = session
        super().__init__()
        os.setpgid(self._pid, self._pid)

    def introduce_child(self) -> None:
        """Runs in the child, so that there is no moment at which it exists and is unknown."""
        self.tell(str(os.getpid()))

    def tell(self, news: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._pipe, f"{news}\n".encode())

    def _serve(self, inbox: int) -> None:
        with open(inbox) as file:
            news = file.read().split()
        if news and self.CHILD_ENDED not in news:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(news[0]), signal.SIGKILL)
        try:
            if news and self.REPORTED not in news:
                self._session.report(failed=False)
        finally:
            self._session.close()


def die_by(number: int) -> int:
    """End as the child did, so that a shell or a scheduler sees the same signal."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the child's core dump is the one that matters
    with contextlib.suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number
