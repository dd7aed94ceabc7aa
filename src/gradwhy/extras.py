"""Optional dependencies, and what to say when one is missing."""

import importlib.util

from gradwhy.errors import InputError


class MissingExtraError(InputError, ImportError):
    pass


def require(module: str, purpose: str, package: str | None = None) -> None:
    """Checks without importing, which can take seconds."""
    if importlib.util.find_spec(module) is None:
        pin = " 'numpy<1.24'" if importlib.util.find_spec("mxnet") else ""  # or pip would leave mxnet unable to import
        raise MissingExtraError(f"{purpose} needs {package or module}: `pip install {package or module}{pin}`")
