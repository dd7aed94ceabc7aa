"""A Trainer as the shared observer knows an optimizer: groups of weights with a rate, and state."""

import weakref
from collections.abc import Callable
from typing import Any

from mxnet import gluon

from gradwhy.observe.gluon import variables


class TrainerView:
    def __init__(self, trainer: gluon.Trainer) -> None:
        self._trainer: Callable[[], Any] = weakref.ref(trainer)
        self.param_groups: list[dict[str, Any]] = []
        self.scheduled_rate: float | None = None
        self.regroup()

    @property
    def algorithm(self) -> Any:
        return self._trainer()._optimizer

    @property
    def state(self) -> dict[int, dict[str, object]]:
        states = self._trainer()._updaters[0].states
        return {index: {"value": state} for index, state in states.items() if state is not None}

    def regroup(self) -> None:
        """By `lr_mult`. A multiplier of 0 is Gluon's other way to freeze, and makes no group of its own."""
        groups: dict[float, list[variables.Variable]] = {}
        for parameter in self._trainer()._params:
            if variables.is_weight(parameter):
                groups.setdefault(parameter.lr_mult or 1.0, []).append(variables.of_parameter(parameter))
        decay = self.algorithm.wd
        self.param_groups = [{"params": members, "multiplier": key, "wd": decay} for key, members in groups.items()]

    def note_rates(self) -> None:
        """A scheduler may count its calls, so it is never asked. What it last told the optimizer is used."""
        algorithm = self.algorithm
        rate = algorithm.lr if algorithm.lr_scheduler is None else self.scheduled_rate
        for group in self.param_groups:
            group["lr"] = None if rate is None else rate * group["multiplier"]
