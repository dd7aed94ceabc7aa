"""The PyTorch observer."""

from gradwhy.observe.recorder import Recorder
from gradwhy.observe.torch import existing, hooks
from gradwhy.observe.torch.observer import Observer


def observe(recorder: Recorder) -> Observer:
    """From the import of torch on, when nothing has been built yet."""
    observer = Observer(recorder)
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
