"""The PyTorch observer."""

from gradwhy.observe.recorder import Recorder
from gradwhy.observe.torch import hooks
from gradwhy.observe.torch.observer import Observer


def observe(recorder: Recorder) -> Observer:
    observer = Observer(recorder)
    try:
        hooks.install(observer)
        observer.start()
    except BaseException:
        observer.stop()
        raise
    return observer
