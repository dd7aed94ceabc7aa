"""The PyTorch observer."""

from gradwhy.observe.recorder import Recorder
from gradwhy.observe.torch import existing, hooks
from gradwhy.observe.torch.observer import Observer


def observe(recorder: Recorder) -> Observer:
    """From the import of torch on, when nothing has been built yet."""
    observer = Observer(recorder)
    if recorder.options.explain:  # first, so that the observer has counted the steps when a backward gets to it
        from gradwhy.observe.torch.explain import first_update
        from gradwhy.observe.torch.explain.explainer import Explainer

        explainer = Explainer(keep=())
        explainer.start()
        first_update.attach(observer, explainer)
        observer.guard.patches.on_undo(explainer.stop)
    _attach(observer)
    return observer


def join(observer: Observer) -> None:
    """In the middle of a program, for the first time or again."""
    _attach(observer)
    observer.guard.run(existing.adopt, observer)


def _attach(observer: Observer) -> None:
    try:
        hooks.install(observer)
        observer.start()
    except BaseException:
        observer.stop()
        raise
