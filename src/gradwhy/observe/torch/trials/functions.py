"""Compare the backward of a hand-written `autograd.Function` with finite differences of its forward."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwhy.evidence import Site
from gradwhy.evidence.trials import Function, Slopes
from gradwhy.observe.source import sites
from gradwhy.observe.torch.trials.taps import found_in, is_dense, mapped

ELEMENTS = 24  # of each argument
WIDTHS = {torch.float64: 1e-6, torch.float32: 3e-3}  # of a difference, over the size of the argument


class Call(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    site: Site | None


def is_users(function: Any) -> bool:
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    return code is not None and sites.kind_of(code.co_filename) == sites.USER


def copied(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(mapped(args, lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad)))


def check(call: Call) -> Function:
    code = inspect.unwrap(call.function.backward).__code__
    last = max(offset for offset, _, line in code.co_lines() if line)
    record = Function(call.function.__name__, call.site, sites.resolve((code, last)))
    for dtype in WIDTHS:  # code with constants or kernels of its own may not take doubles
        try:
            _measure(call, dtype, record)
        except Exception as error:
            record.failure = f"it raised {type(error).__name__} when it was called alone"
        else:
            break
    return record


def _measure(call: Call, dtype: torch.dtype, record: Function) -> None:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.detach().to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

    wanted = [
        n for n, each in enumerate(call.args) if isinstance(each, Tensor) and each.requires_grad and is_dense(each)
    ]
    args, generator = list(mapped(call.args, cast)), torch.Generator().manual_seed(0)
    leaves = [args[number].contiguous().requires_grad_() for number in wanted]

    def forward() -> list[Tensor]:
        given = dict(zip(wanted, leaves, strict=True))
        with torch.random.fork_rng():
            torch.manual_seed(0)
            result = call.function.apply(*mapped([given.get(n, each) for n, each in enumerate(args)], Tensor.clone))
        return [tensor for tensor in found_in(result) if tensor.is_floating_point() and tensor.requires_grad]

    def backward(factor: float) -> list[Tensor]:
        found = torch.autograd.grad(forward(), leaves, [factor * each for each in weights], materialize_grads=True)
        return [gradient.flatten() / factor for gradient in found]

    def slope(leaf: Tensor, element: int, width: float) -> float:
        values, ends = leaf.detach().view(-1), []
        old = values[element].clone()
        for step in (width, -width):
            values[element] = old + step
            ends.append([each.detach() for each in forward()])
        values[element] = old
        return sum(float(((a - b) * w).double().sum()) for a, b, w in zip(*ends, weights, strict=True)) / (2 * width)

    with torch.enable_grad():
        outputs = forward()
        weights = [torch.randn(each.shape, generator=generator).to(each) for each in outputs]
        given = backward(1)
        record.is_linear = all(map(_is_close, given, backward(-1e-3)))
        record.is_identity = any(o.shape == leaf.shape and torch.equal(o, leaf) for o in outputs for leaf in leaves)
        record.slopes, record.failure = [], ""
        for number, leaf, gradient in zip(wanted, leaves, given, strict=True):
            elements = torch.randperm(leaf.numel(), generator=generator)[:ELEMENTS].tolist()
            width = WIDTHS[dtype] * (float(leaf.detach().abs().mean()) or 1.0)
            fine, coarse = ([slope(leaf, element, times * width) for element in elements] for times in (1, 2))
            record.slopes.append(Slopes(number, gradient[elements].tolist(), fine, coarse))


def _is_close(one: Tensor, other: Tensor) -> bool:
    return float((one - other).norm()) <= 1e-2 * float(one.norm())
