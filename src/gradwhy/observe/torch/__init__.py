"""The PyTorch observer."""

from typing import Any

from gradwhy.observe.common import first_update
from gradwhy.observe.recorder import Recorder
from gradwhy.observe.torch import existing, hooks
from gradwhy.observe.torch.observer import Observer

__all__ = ["Observer", "join", "new_explainer", "observe"]


def observe(recorder: Recorder) -> Observer:
    """From the import of torch on, when nothing has been built yet."""
    observer = Observer(recorder)
    if recorder.options.explain:  # first, so that the observer has counted the steps when a backward gets to it
        first_update.attach(observer, new_explainer(keep=()))
    hooks.attach(observer)
    return observer


def new_explainer(keep: tuple[str, ...]) -> Any:
    from gradwhy.observe.torch.explain.explainer import Explainer

    return Explainer(keep)


def join(observer: Observer) -> None:
    """In the middle of a program, for the first time or again."""
    hooks.attach(observer)
    observer.guard.run(existing.adopt, observer)
