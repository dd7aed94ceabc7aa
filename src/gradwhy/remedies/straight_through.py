"""The straight-through estimator, for any framework."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from gradwhy.errors import InputError
from gradwhy.remedies.arguments import comes_from, kind_of, not_floating

T = TypeVar("T")


def ste(fn: Callable[[T], T], x: T, backward: Callable[[T], T] | None = None) -> T:
    """Exactly `fn(x)`, with the gradient of `x` itself, or that of `backward(x)`.

    `x` is a torch tensor, or an MXNet array or Symbol. A result of booleans or integers comes back as floats, since
    nothing else can carry a gradient.
    """
    if not callable(fn) or hasattr(fn, "list_outputs"):  # a Symbol can be called
        raise InputError(f"ste(fn, x): fn must be a function such as `sign`, not {kind_of(fn)}")
    if backward is not None and not callable(backward):
        raise InputError(f"ste(fn, x, backward): backward must be a function such as `tanh`, not {kind_of(backward)}")
    estimate: Callable[..., Any]
    if comes_from("torch", x):
        from gradwhy.remedies.torch.straight_through import estimate
    elif comes_from("mxnet", x):
        from gradwhy.remedies.mxnet.straight_through import estimate
    else:
        raise not_floating(x)
    return cast(T, estimate(fn, x, backward))
