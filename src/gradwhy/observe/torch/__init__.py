"""The PyTorch observer."""

from typing import Any

from gradwhy.evidence.trials import Change
from gradwhy.observe.framework import Framework
from gradwhy.observe.torch import existing
from gradwhy.observe.torch.hooks import functional, gradients, scalers, steps, weights
from gradwhy.observe.torch.observer import Observer


def _new_explainer(keep: tuple[str, ...]) -> Any:
    from gradwhy.observe.torch.explain.explainer import Explainer

    return Explainer(keep)


def _begin_trial(observer: Observer, change: Change) -> None:
    from gradwhy.observe.torch import trials

    trials.begin(observer, change)


_HOOKS = [*gradients.HOOKS, functional.install, steps.install, *scalers.HOOKS, *weights.HOOKS, Observer.install]
FRAMEWORK = Framework(Observer, _HOOKS, existing.adopt, _new_explainer, _begin_trial)
