"""What the hooks share."""

import functools
from collections.abc import Callable
from typing import Any

import mxnet as mx
from mxnet import nd

from gradwhy.observe import tracebacks
from gradwhy.observe.gluon.observer import Observer

ARRAY_CLASSES = (nd.NDArray, mx.np.ndarray)


def afterwards(observer: Observer, owner: Any, name: str, action: Callable[..., object], traced: bool = False) -> None:
    """`action` gets the result, and then the positional arguments, of each call that succeeds."""
    original, guard, tracer = getattr(owner, name), observer.guard, observer.tracer

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            result = original(*args, **kwargs)
            if not traced or (tracer.allowance > 0 and is_traced(observer)):
                guard.run(action, result, *args)
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise
        return result

    guard.patches.set(owner, name, wrapper)


def is_traced(observer: Observer) -> bool:
    return not (observer.tracer.depth or observer.stepper or observer.backward or observer.guard.thread.busy)
