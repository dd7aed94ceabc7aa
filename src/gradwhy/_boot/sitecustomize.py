"""Python imports this at start-up, because `gradwhy run` puts its folder first on PYTHONPATH."""

import contextlib
import os
import sys


def _start() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    # A child process may be another Python, in which gradwhy is not installed.
    with contextlib.suppress(Exception):
        from gradwhy.observe.process.attach import attach

        attach()
    # Hand over to the environment's own sitecustomize. If there is none, `site` expects this very ImportError.
    del sys.modules[__name__]
    __import__("sitecustomize")


_start()
