"""The errors that a user is meant to read."""

import importlib.util

OTHER_PYTHON = "if you train with another Python, install gradwhy there and use `python -m gradwhy run`"
# What the diagnosis goes on after, so that a bug of ours does not cost the report. The tests empty it.
UNFORESEEN: tuple[type[Exception], ...] = (Exception,)


class UnsupportedError(RuntimeError):
    """A version of a framework that gradwhy cannot observe. The message is one line, and the training goes on."""


class InputError(ValueError):
    """Something that the user gave cannot be used. The message is one line, and says why."""


class MissingExtraError(InputError, ImportError):
    pass


def require(module: str, purpose: str) -> None:
    """Checks without importing, which can take seconds."""
    if importlib.util.find_spec(module) is None:
        pin = " 'numpy<1.24'" if importlib.util.find_spec("mxnet") else ""  # or pip would leave mxnet unable to import
        raise MissingExtraError(f"{purpose} needs {module}: `pip install {module}{pin}`")
