"""The losses that no backward starts from."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from gradwhy.evidence.losses import Kind, Validation
from gradwhy.observe.collector import Collector
from gradwhy.observe.collectors.curves import CurveCollector
from gradwhy.observe.loop import Loop
from gradwhy.observe.measure import Tensor
from gradwhy.observe.source.sites import CallStack

MAX_LINES = 16


class ValidationCollector(Collector):
    def __init__(self, loop: Loop, curves: CurveCollector) -> None:
        self._loop = loop
        self._curves = curves
        self._records: dict[Any, Validation] = {}
        loop.evidence.validations = []

    def note(self, key: Hashable, kind: Kind, where: CallStack, loss: Tensor, targets: int, divisor: int = 1) -> None:
        """The mean of `loss`, over `divisor`, is the mean over this many targets."""
        evidence = self._loop.evidence
        if not (evidence.time or evidence.optimizers):
            return  # a program that only evaluates pays nothing
        if key not in self._records:
            self._keep({**dict(list(self._records.items())[1 - MAX_LINES :]), key: Validation(kind, where.site())})
        record = self._records[key]
        record.series.at(evidence.steps)
        self._curves.read([loss], functools.partial(_add, record, evidence.steps, targets, divisor))

    def forget(self, is_training: Callable[[Any], object]) -> None:
        self._keep({key: record for key, record in self._records.items() if not is_training(key)})

    def _keep(self, records: dict[Hashable, Validation]) -> None:
        self._records, self._loop.evidence.validations = records, list(records.values())


def _add(record: Validation, step: int, targets: int, divisor: int, value: float) -> None:
    record.series.add(step, value / divisor, targets)
