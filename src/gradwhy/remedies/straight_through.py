"""The straight-through estimator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwhy.errors import InputError

Elementwise = Callable[[Tensor], Tensor]


class StraightThrough(torch.autograd.Function):
    """The value of `hard` on the graph of `soft`. No arithmetic joins them, so nothing rounds or turns into NaN."""

    generate_vmap_rule = True

    @staticmethod
    def forward(soft: Tensor, hard: Tensor) -> Tensor:
        # Autograd forbids writing to an input that is returned as it is, and `hard` may share memory with `x`.
        return hard.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        """Nothing is saved, but `torch.func` accepts only a function that has this method."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None

    @staticmethod
    def jvp(ctx: Any, soft: Tensor, hard: Tensor) -> Tensor:
        return soft.clone()


# Left to itself, Dynamo refuses a `jvp`, and under `vmap` it inlines `forward` and silently drops the gradient.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _join(soft: Tensor, hard: Tensor) -> Any:
    return StraightThrough.apply(soft, hard)  # type: ignore[no-untyped-call]


def ste(fn: Elementwise, x: Tensor, backward: Elementwise | None = None) -> Tensor:
    """Exactly `fn(x)`, with the gradient of `x` itself, or that of `backward(x)`.

    A result of booleans or integers comes back as floats, since no other tensor can carry a gradient.
    """
    if not callable(fn):
        raise InputError(f"ste(fn, x): fn must be a function such as torch.sign, not {_kind(fn)}")
    if backward is not None and not callable(backward):
        raise InputError(f"ste(fn, x, backward): backward must be a function such as torch.tanh, not {_kind(backward)}")
    if not _differentiable(x):
        raise InputError(f"ste(fn, x): x must be a floating-point tensor, not {_kind(x)}")

    with torch.no_grad():
        hard = _call("fn", fn, x.detach()).detach()
    if not _differentiable(hard):
        # Half precision holds every 8-bit integer, but not every wider one.
        hard = hard.to(x.dtype if hard.dtype.itemsize == 1 else torch.promote_types(x.dtype, torch.float32))

    soft = x
    if backward is not None:
        soft = _call("backward", backward, x)
        if not _differentiable(soft):
            raise InputError(f"ste: backward ({_name(backward)}) returned {_kind(soft)}, which has no gradient")

    result: Tensor = _join(soft.to(hard.device, hard.dtype), hard)
    return result


def _call(role: str, function: Elementwise, x: Tensor) -> Tensor:
    shape = x.shape
    result = function(x)
    if not isinstance(result, Tensor):
        raise InputError(f"ste: {role} ({_name(function)}) must return a tensor, not {_kind(result)}")
    if result.shape != shape:
        raise InputError(
            f"ste: {role} ({_name(function)}) changed the shape from {tuple(shape)} to {tuple(result.shape)}; "
            "it must return one value for each element of x"
        )
    return result


def _differentiable(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _name(function: object) -> str:
    function = getattr(function, "func", function)  # a functools.partial
    return getattr(function, "__name__", type(function).__name__)


def _kind(value: object) -> str:
    return f"a tensor of {value.dtype}" if isinstance(value, Tensor) else type(value).__name__
