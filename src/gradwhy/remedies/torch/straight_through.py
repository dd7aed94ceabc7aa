"""The straight-through estimator as an autograd function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwhy.remedies.arguments import call, no_gradient, not_floating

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


def estimate(fn: Elementwise, x: Tensor, backward: Elementwise | None) -> Tensor:
    if not _differentiable(x):
        raise not_floating(x)

    with torch.no_grad():
        hard = call("fn", fn, x.detach(), Tensor, "a tensor").detach()
    if not _differentiable(hard):
        # Half precision holds every 8-bit integer, but not every wider one.
        hard = hard.to(x.dtype if hard.dtype.itemsize == 1 else torch.promote_types(x.dtype, torch.float32))

    soft = x
    if backward is not None:
        soft = call("backward", backward, x, Tensor, "a tensor")
        if not _differentiable(soft):
            raise no_gradient(backward, soft)

    result: Tensor = _join(soft.to(hard.device, hard.dtype), hard)
    return result


def _differentiable(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
