"""Observers: the only code that runs inside the training process and touches a framework."""

PACKAGES = {"torch": "torch", "mxnet": "gluon"}  # by the module of a framework, the package of its observer
