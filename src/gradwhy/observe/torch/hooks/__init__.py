"""Every place at which gradwhy attaches itself to torch. All of it can be undone."""

from gradwhy.observe.torch import mode
from gradwhy.observe.torch.hooks import gradients, steps, weights
from gradwhy.observe.torch.observer import Observer


def attach(observer: Observer) -> None:
    try:
        for hooks in (gradients, steps, weights):
            hooks.install(observer)
        mode.hide(observer.mode, observer.guard, observer.place_mode)
        observer.start()
    except BaseException:
        observer.stop()
        raise
