"""Gluon's one experiment: another learning rate."""

from typing import Any

import mxnet as mx

from gradwhy.evidence.trials import Change
from gradwhy.observe.collectors.trial import TrialCollector
from gradwhy.observe.gluon.observer import Observer


def begin(observer: Observer, change: Change) -> None:
    trial = TrialCollector(observer, change)
    observer.collectors.append(trial)

    def rates(original: Any, *args: Any) -> list[float]:
        trial.record.rate_changes += 1
        return [rate * change.factor for rate in original(*args)]

    if change.factor != 1:  # every optimizer asks this, after its schedule
        kind = mx.optimizer.Optimizer
        observer.guard.patches.set(kind, "_get_lrs", observer.guard.instead(kind._get_lrs, rates))
