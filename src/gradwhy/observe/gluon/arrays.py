"""Read an NDArray, and learn the gradient at one, without running a second forward or backward."""

import ctypes
import math
from typing import Any

import numpy as np
from mxnet import autograd, base, nd
from numpy.typing import NDArray

from gradwhy.observe.gluon import engine

Array = Any  # an NDArray, or an `mx.np.ndarray`

_FROM_ENGINE = "_gradwhy_from_engine"
_LIB = base._LIB


def read(array: Array, shared: bool) -> NDArray[Any] | None:
    """A copy of its values, if it has any and they are floats. `shared` says that a layer may be reading it too."""
    try:
        dtype, shape = np.dtype(array.dtype), array.shape
        if dtype.kind != "f" or not math.prod(shape) or engine.has_failed(array):
            return None
        if isinstance(array, nd.sparse.BaseSparseNDArray):
            with autograd.pause(autograd.is_training()):
                array = array.tostype("default")
        if shared:  # MKL-DNN rearranges what a layer reads, in place and with no lock
            base.check_call(_LIB.MXNDArrayWaitToWrite(array.handle))
        values = np.empty(shape, dtype)
        address, length = ctypes.c_void_p(values.ctypes.data), ctypes.c_size_t(values.size)
        base.check_call(_LIB.MXNDArraySyncCopyToCPU(array.handle, address, length))
        return values
    except base.MXNetError as error:
        # Asking for a shape that depends on values waits too. What that raises is the user's error, and theirs to see.
        setattr(error, _FROM_ENGINE, True)
        raise


def size(array: Array) -> int:
    """A sparse array refuses `.size`."""
    return math.prod(array.shape)


def is_float(array: Array) -> bool:
    return bool(np.dtype(array.dtype).kind == "f")


def is_from_engine(error: Exception) -> bool:
    return hasattr(error, _FROM_ENGINE)


def twin(array: Array) -> Array:
    """Another object for the same memory and the same place in the graph."""
    handle = base.NDArrayHandle()
    base.check_call(_LIB.MXShallowCopyNDArray(array.handle, ctypes.byref(handle)))
    return nd.sparse._ndarray_cls(handle)


_flag = ctypes.c_int()
_flag_address = ctypes.byref(_flag)


def is_fresh(array: Array) -> bool:
    """Whether a backward has reached it since the last update. As `_fresh_grad`, with fewer calls."""
    _LIB.MXNDArrayGetGradState(array.handle, _flag_address)
    return bool(_flag.value)


def can_probe(array: Array) -> bool:
    return bool(array.stype == "default" and is_float(array) and size(array))


def probe(array: Array) -> tuple[Array, Array]:
    """The same bits, to be passed on in its place, and a leaf whose `.grad` will be the gradient at this point."""
    value = twin(array)
    with autograd.pause(autograd.is_training()):
        zero = nd.negative(nd.zeros_like(value))  # adding +0 would turn -0 into +0
        zero.attach_grad()
    result = nd.elemwise_add(value, zero)
    return (result if type(array) is nd.NDArray else result.as_np_ndarray()), zero


def arrays_in(value: object) -> list[Array]:
    if isinstance(value, list | tuple):
        return [array for item in value for array in arrays_in(item)]
    return [value] if isinstance(value, nd.NDArray) else []
