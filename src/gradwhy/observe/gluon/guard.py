"""Keeps gradwhy off the engine's threads, and passes on the errors that its reading brings to light."""

import threading
from collections.abc import Callable

from gradwhy.observe.gluon.arrays import is_from_engine
from gradwhy.observe.hooks import guard


class _ThreadState(guard.ThreadState):
    def __init__(self) -> None:
        # The engine runs a custom op's Python on a thread of its own, where waiting for an array would never end.
        ours = (thread.ident for thread in threading.enumerate() if not thread.name.startswith("Dummy-"))
        self.busy = threading.get_ident() not in ours


THREAD = _ThreadState()  # one for all watchers, so that none takes another's ops for the user's


class Guard(guard.Guard):
    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        super().__init__(on_failure)
        self.thread = THREAD

    def is_users(self, error: Exception) -> bool:
        return is_from_engine(error) or super().is_users(error)
