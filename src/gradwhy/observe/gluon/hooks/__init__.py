"""Every place at which gradwhy attaches itself to MXNet. All of it can be undone."""

from gradwhy.observe.gluon.hooks import tracing, training, weights
from gradwhy.observe.gluon.observer import Observer


def attach(observer: Observer) -> None:
    try:
        for hooks in (training, weights, tracing):
            hooks.install(observer)
        observer.start()
    except BaseException:
        observer.stop()
        raise
