"""The PyTorch observer."""

from typing import Any

from gradwhy.observe.common.framework import Framework
from gradwhy.observe.torch import existing
from gradwhy.observe.torch.hooks import gradients, steps, weights
from gradwhy.observe.torch.observer import Observer


def _new_explainer(keep: tuple[str, ...]) -> Any:
    from gradwhy.observe.torch.explain.explainer import Explainer

    return Explainer(keep)


FRAMEWORK = Framework(
    Observer, [gradients.install, steps.install, weights.install, Observer.hide_mode], existing.adopt, _new_explainer
)
