"""The straight-through estimator in MXNet's own ops, so that it can be hybridized and exported."""

from collections.abc import Callable
from typing import Any

import numpy as np
from mxnet import MXNetError, nd, sym

from gradwhy.errors import InputError
from gradwhy.remedies.arguments import call, no_gradient, not_floating
from gradwhy.remedies.mxnet.arrays import classic, is_floating, styled_like

Elementwise = Callable[[Any], Any]


def estimate(fn: Elementwise, x: Any, backward: Elementwise | None) -> Any:
    symbolic = isinstance(x, sym.Symbol)
    if not symbolic and not (isinstance(x, nd.NDArray) and is_floating(x.dtype)):
        raise not_floating(x)
    F = sym if symbolic else nd

    # Blocked on the way in too: the zeros that come back through `fn` turn into NaN where its slope is infinite.
    hard = _call("fn", fn, styled_like(x, F.BlockGrad(classic(x))))
    soft = classic(x) if backward is None else _call("backward", backward, x)
    x_type, hard_type, soft_type = _types([classic(x), hard, soft])
    if x_type is not None and not is_floating(x_type):
        raise InputError(f"ste(fn, x): x must be a floating-point tensor, not a Symbol of {np.dtype(x_type)}")
    if soft_type is not None and not is_floating(soft_type):
        raise no_gradient(backward, soft)

    if hard_type is not None and not is_floating(hard_type):
        # Half precision holds every 8-bit integer, but not every wider one.
        floating = x_type or np.float32
        hard_type = floating if np.dtype(hard_type).itemsize == 1 else np.promote_types(floating, np.float32).type
        hard = F.cast(hard, dtype=hard_type)
    if hard_type is not None and hard_type != soft_type:
        soft = F.cast(soft, dtype=hard_type)

    # `sign_ste` has the gradient of its input and a finite value, so this is +0 even where `soft - soft` is NaN.
    carrier = F.contrib.sign_ste(soft)
    zero = F.elemwise_sub(F.BlockGrad(carrier), carrier)
    return styled_like(x, F.elemwise_sub(F.BlockGrad(hard), zero))  # to add +0 would turn -0 into +0


def _call(role: str, function: Elementwise, x: Any) -> Any:
    kind, noun = (sym.Symbol, "a Symbol") if isinstance(x, sym.Symbol) else (nd.NDArray, "an NDArray")
    return classic(call(role, function, x, kind, noun, shaped=kind is nd.NDArray))


def _types(values: list[Any]) -> list[Any]:
    """None for a Symbol whose type follows from inputs that are not known until it runs."""
    if isinstance(values[0], nd.NDArray):
        return [value.dtype for value in values]
    known = [_inferred(value, {}) for value in values]
    if known[1] is None:  # a comparison in `mx.np` says that it gives booleans only once it knows its operands
        attributes = values[1].attr_dict()
        untyped = {name: np.float32 for name in values[1].list_inputs() if "__dtype__" not in attributes.get(name, ())}
        guess = _inferred(values[1], untyped)
        known[1] = None if guess is None or is_floating(guess) else guess
    return known


def _inferred(symbol: Any, assumed: dict[str, Any]) -> Any:
    try:
        outputs = symbol.infer_type_partial(**assumed)[1]
    except MXNetError:  # some ops refuse to go on from an unknown type
        return None
    return outputs[0] if outputs else None
