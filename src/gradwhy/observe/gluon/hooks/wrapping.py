"""What the hooks share."""

from collections.abc import Callable
from typing import Any

import mxnet as mx
from mxnet import nd

from gradwhy.observe.gluon.observer import Observer

ARRAY_CLASSES = (nd.NDArray, mx.np.ndarray)


def replace(observer: Observer, owner: Any, name: str, call: Callable[..., Any], traced: bool = False) -> None:
    """`call` runs in the original's place, and is given that and the arguments. `traced` limits it to traced ops."""
    guard, tracer = observer.guard, observer.tracer
    untraced = (lambda: tracer.allowance <= 0 or not is_traced(observer)) if traced else None
    guard.patches.set(owner, name, guard.instead(getattr(owner, name), call, unless=untraced))


def afterwards(observer: Observer, owner: Any, name: str, action: Callable[..., object], traced: bool = False) -> None:
    """`action` gets the result, and then the positional arguments, of each call that succeeds."""

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        observer.guard.run(action, result, *args)
        return result

    replace(observer, owner, name, call, traced)


def is_traced(observer: Observer) -> bool:
    return not (observer.tracer.depth or observer.stepping_trainer or observer.backward or observer.guard.thread.busy)
