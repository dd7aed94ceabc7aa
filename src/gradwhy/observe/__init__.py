"""Observers: the only code that runs inside the training process and touches a framework."""

import importlib
from typing import TYPE_CHECKING, Any

from gradwhy.errors import UnsupportedError

if TYPE_CHECKING:
    from gradwhy.observe.framework import Framework

PACKAGES = {"torch": "torch", "mxnet": "gluon"}  # by the module of a framework, the package of its observer
OLDEST_TORCH = (2, 10)  # that passes the tests


def load(package: str) -> "Framework[Any]":
    if package == "torch":
        version = str(importlib.import_module("torch").__version__)
        if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
            oldest = ".".join(map(str, OLDEST_TORCH))
            raise UnsupportedError(f"torch {version} is too old to observe: gradwhy needs torch {oldest} or later")
    framework: Framework[Any] = importlib.import_module(f"{__name__}.{package}").FRAMEWORK
    return framework
