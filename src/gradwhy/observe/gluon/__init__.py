"""The MXNet Gluon observer."""

from typing import Any

from gradwhy.observe.framework import Framework
from gradwhy.observe.gluon import existing, trials
from gradwhy.observe.gluon.hooks import tracing, training, weights
from gradwhy.observe.gluon.observer import Observer


def _new_explainer(keep: tuple[str, ...]) -> Any:
    from gradwhy.observe.gluon.explainer import Explainer

    return Explainer(keep, FRAMEWORK.join)


FRAMEWORK: Framework[Observer] = Framework(
    Observer, [*training.HOOKS, *weights.HOOKS, *tracing.HOOKS], existing.adopt, _new_explainer, trials.begin
)
