"""A Gluon block's parameters: their names, their copies, and writing those back."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.numpy import ndarray

from gradwhy.errors import InputError
from gradwhy.remedies.mxnet.arrays import classic, styled_like

_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var")
MODEL = gluon.Block


def weights(block: Any, *, buffers: bool) -> list[tuple[str, Any]]:
    found = list(_by_path(block, ""))
    known = {id(parameter) for _, parameter, _ in found}
    # One that was made by `self.params.get` and kept in a list trains, and has no attribute path.
    others = [parameter for parameter in block.collect_params().values() if id(parameter) not in known]
    found += [(parameter.name, parameter, _is_buffer(parameter)) for parameter in others]
    return [(name, parameter) for name, parameter, is_buffer in found if is_buffer == buffers]


def total(parts: list[Any]) -> Any:
    # `add_n` is one node, where a running sum would look like a loss term for every parameter.
    widest = np.result_type(*{part.dtype for part in parts})
    alike = [classic(part).as_in_context(parts[0].ctx).astype(widest, copy=False) for part in parts]
    summed = styled_like(parts[0], nd.add_n(*alike))
    return summed.reshape(()) if isinstance(summed, ndarray) else summed


class Copy:
    """One parameter's starting value, as its first context has it."""

    def __init__(self, parameter: Any, names: list[str]) -> None:
        self.names = names
        with autograd.pause():
            self._exact = self._cast = classic(self._values(parameter)).copy()
        self._finite = self._is_finite()
        self.shape: tuple[int, ...] = self._exact.shape

    def misfit(self, parameter: Any) -> str | None:
        return None if parameter._stype == "default" else f"changed its storage to {parameter._stype}"

    def distance(self, parameter: Any) -> Any:
        values = self._values(parameter)
        # In half precision a small difference squares to zero, and a large sum overflows.
        wide = np.float64 if values.dtype == np.float64 else np.float32
        now, start = (array.astype(wide, copy=False) for array in (classic(values), self._like(values)))
        difference = now - start
        if not self._finite:  # a mask of -inf that has stayed so is at no distance, though inf - inf is NaN
            with autograd.pause():
                stayed, zeros = (now == start) + (now != now) * (start != start), nd.zeros_like(start)
            difference = nd.where(stayed, zeros, difference)
        return styled_like(values, nd.sum(nd.square(difference)))

    def equals(self, parameter: Any) -> bool:
        start = self._like(self._values(parameter)).asnumpy()
        return all(np.array_equal(values.asnumpy(), start, equal_nan=True) for values in parameter.list_data())

    def to_write(self, parameter: Any) -> Any:
        values = self._values(parameter)
        return styled_like(values, self._like(values))

    def write(self, parameter: Any, start: Any) -> None:
        with autograd.pause():
            parameter.set_data(start)  # in place, on every context, and a kvstore's copy is made anew

    def _values(self, parameter: Any) -> Any:
        name = self.names[0]
        if parameter._stype != "default":
            raise InputError(f"snapshot: {name} is stored as {parameter._stype}, and only dense parameters are copied")
        try:
            parameter.list_data()
        except gluon.parameter.DeferredInitializationError:
            raise InputError(
                f"snapshot: {name} has no values yet, because its initialisation is deferred; run one batch first"
            ) from None
        except RuntimeError:
            raise InputError(f"snapshot: {name} has no values yet; call `initialize()` first") from None
        return parameter.data(parameter.list_ctx()[0])

    def _like(self, values: Any) -> Any:
        """The start as the block's own `cast` or `reset_ctx` would have left it, so that a cast is no movement."""
        if (self._cast.ctx, self._cast.dtype) != (values.ctx, values.dtype):
            with autograd.pause():
                # The first dtype is kept beside the cast, or a spell in half precision would round the start for good.
                self._exact = self._exact.as_in_context(values.ctx)
                self._cast = self._exact.astype(values.dtype, copy=False)
            self._finite = self._is_finite()
        return self._cast

    def _is_finite(self) -> bool:
        return bool(np.isfinite(self._cast.asnumpy()).all())


def _by_path(block: Any, prefix: str) -> Iterator[tuple[str, Any, bool]]:
    if isinstance(block, gluon.SymbolBlock):  # whose paths are its names, cut short at an arbitrary letter
        states = set(block._cached_graph[1].list_auxiliary_states())
        yield from ((prefix + name, parameter, name in states) for name, parameter in block.params.items())
        return
    # The recurrent layers, which have no children, rename their parameters in this method.
    own = block._reg_params if block._children else block._collect_params_with_prefix()
    yield from ((prefix + name, parameter, _is_buffer(parameter)) for name, parameter in own.items())
    for name, child in block._children.items():
        yield from _by_path(child, f"{prefix}{name}.")


def _is_buffer(parameter: Any) -> bool:
    """What can never have a gradient. A frozen weight is still a parameter."""
    constant = isinstance(parameter, gluon.Constant) or not parameter._differentiable
    return constant or parameter.name.endswith(_STATISTICS)
