"""Observers: the only code that runs inside the training process and touches a framework."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradwhy.observe.common.framework import Framework

PACKAGES = {"torch": "torch", "mxnet": "gluon"}  # by the module of a framework, the package of its observer


def load(package: str) -> "Framework[Any]":
    framework: Framework[Any] = importlib.import_module(f"{__name__}.{package}").FRAMEWORK
    return framework
