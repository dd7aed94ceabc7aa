"""Observers: the only code that runs inside the training process and touches a framework."""
