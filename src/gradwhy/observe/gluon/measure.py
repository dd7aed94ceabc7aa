"""The measurements of `measure.Measures` on Gluon's arrays. They are made in numpy, so no op joins the graph."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from mxnet import gluon
from numpy.typing import NDArray

from gradwhy.evidence import Parameter
from gradwhy.observe.gluon import arrays
from gradwhy.observe.gluon.variables import Gradient, Variable
from gradwhy.observe.measure import BUCKETS, Fingerprint, Tensor, Work, largest_in, subset_of, widened
from gradwhy.observe.source import sites
from gradwhy.store.buffer import Copy

R = TypeVar("R")
BLOCK_CALL = gluon.Block.__call__.__code__

work = Work()


def values_of(tensor: Tensor) -> NDArray[Any] | None:
    array = tensor.array if isinstance(tensor, Variable | Gradient) else tensor
    values = None if array is None else arrays.read(array, shared=not isinstance(tensor, Gradient))
    work.add(0 if values is None else values.size)
    return values


def describe(variable: Variable, record: Parameter) -> None:
    if variable.array is not None:
        record.shape, record.dtype = tuple(variable.array.shape), np.dtype(variable.array.dtype).name


def in_forward() -> bool:
    return any(frame.f_code is BLOCK_CALL for frame in sites.frames())


def is_declared(variable: Variable) -> bool:
    return variable.parameter is not None


def count(variable: Variable) -> int:
    return 0 if variable.array is None else arrays.size(variable.array)


def size_in_bytes(variable: Variable) -> int:
    return count(variable) * np.dtype(variable.array.dtype).itemsize if variable.array is not None else 0


def on_host(_: Tensor) -> bool:
    """Arrays on a GPU are read one by one, as those on the host are."""
    return True


def anchor(variable: Variable) -> object:
    return variable.parameter and variable.parameter()


def version(tensor: Tensor) -> int:
    return tensor.version if isinstance(tensor, Gradient) else 0


def total_of(values: NDArray[Any]) -> float:
    """The sum, which is not finite if any element is not."""
    with np.errstate(all="ignore"):
        return float(values.sum(dtype=np.float64))


def norm(tensor: Tensor) -> float:
    values = values_of(tensor)
    if values is None:
        return math.nan
    with np.errstate(all="ignore"):
        result = math.sqrt(np.square(values, dtype=np.float64).sum())
    return result if math.isfinite(result) else math.inf


def _bucket_sums(flat: NDArray[Any]) -> NDArray[Any]:
    whole = flat.size - flat.size % BUCKETS
    return np.concatenate([flat[:whole].reshape(-1, BUCKETS).sum(0, dtype=np.float64), flat[whole:]])


def _flatly(measure: Callable[[NDArray[Any]], R]) -> Callable[[Tensor], R | None]:
    return lambda tensor: None if (values := values_of(tensor)) is None else measure(values.reshape(-1))


largest = _flatly(largest_in)
fingerprint = _flatly(Fingerprint.of)
subset = _flatly(subset_of)
elements = _flatly(widened)
buckets = _flatly(_bucket_sums)


def copy(tensor: Tensor) -> Copy | None:
    values = values_of(tensor)
    return None if values is None else Copy(values.dtype.name, values)
