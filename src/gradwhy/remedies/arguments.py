"""What a remedy was given: whose it is, and how to name it in an error."""

from collections.abc import Callable
from typing import Any

from gradwhy.errors import InputError


def comes_from(framework: str, value: object) -> bool:
    """Judged by its classes, so that no framework is imported to find out."""
    return any(base.__module__.partition(".")[0] == framework for base in type(value).__mro__)


def name_of(function: object) -> str:
    function = getattr(function, "func", function)  # a functools.partial
    return getattr(function, "__name__", type(function).__name__)


def kind_of(value: Any) -> str:
    if comes_from("torch", value) and hasattr(value, "requires_grad"):
        return f"a tensor of {value.dtype}"
    if comes_from("mxnet", value) and hasattr(value, "asnumpy") and hasattr(value, "dtype"):
        return f"an array of {name_of(value.dtype) if isinstance(value.dtype, type) else value.dtype}"
    return type(value).__name__


def not_floating(x: object) -> InputError:
    return InputError(f"ste(fn, x): x must be a floating-point tensor, not {kind_of(x)}")


def no_gradient(backward: object, result: object) -> InputError:
    return InputError(f"ste: backward ({name_of(backward)}) returned {kind_of(result)}, which has no gradient")


def call(role: str, function: Callable[[Any], Any], x: Any, kind: type, noun: str, shaped: bool = True) -> Any:
    """`function(x)`, which must be of this kind, and of the same shape if the kind has one."""
    shape = x.shape if shaped else None
    result = function(x)
    if not isinstance(result, kind):
        raise InputError(f"ste: {role} ({name_of(function)}) must return {noun}, not {kind_of(result)}")
    if shape is not None and (returned := result.shape) != shape:  # type: ignore[attr-defined]
        raise InputError(
            f"ste: {role} ({name_of(function)}) changed the shape from {tuple(shape)} to {tuple(returned)}; "
            "it must return one value for each element of x"
        )
    return result
