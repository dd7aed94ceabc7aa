"""MXNet has two interfaces to the same arrays and Symbols: the classic one, and `mx.np`."""

from typing import Any

import numpy as np
from mxnet.numpy import ndarray
from mxnet.symbol.numpy import _Symbol


def classic(value: Any) -> Any:
    """A view, on the same graph, that the classic ops accept."""
    return value.as_nd_ndarray()


def styled_like(original: Any, value: Any) -> Any:
    return value.as_np_ndarray() if isinstance(original, ndarray | _Symbol) else value


def is_floating(dtype: Any) -> bool:
    return bool(np.dtype(dtype).kind == "f")
