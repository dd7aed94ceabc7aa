"""The MXNet Gluon observer."""

from typing import Any

from gradwhy.observe.common.framework import Framework
from gradwhy.observe.gluon import existing
from gradwhy.observe.gluon.hooks import tracing, training, weights
from gradwhy.observe.gluon.observer import Observer


def _new_explainer(keep: tuple[str, ...]) -> Any:
    from gradwhy.observe.gluon.explainer import Explainer

    return Explainer(keep)


FRAMEWORK = Framework(Observer, [training.install, weights.install, tracing.install], existing.adopt, _new_explainer)
