"""MXNet's op hook, which shows the values inside a cached op, forward and backward, and leaves them as they are."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

from mxnet import base, gluon, nd

from gradwhy.observe.gluon.arrays import Array

Listener = Callable[[str, Array], object]

_listeners: list[Listener] = []
_hooked: weakref.WeakSet[gluon.HybridBlock] = weakref.WeakSet()
_errors: list[BaseException] = []


def _heard(name: bytes, _: bytes, handle: int, __: object) -> None:
    try:
        array = nd.sparse._ndarray_cls(base.NDArrayHandle(handle), writable=False)  # ours to free
        for listener in _listeners:
            listener(name.decode(), array)
    except BaseException as error:  # C would print it and go on, and it may be Ctrl-C or the failure of the user's op
        _errors.append(error)


_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)(_heard)


def _register(block: gluon.HybridBlock, callback: Any) -> None:
    if block._cached_op is not None and not block._callback:  # the user's own hook stays
        base.check_call(base._LIB.MXCachedOpRegisterOpHook(block._cached_op.handle, callback, ctypes.c_int(0)))


def listen(listener: Listener, block: gluon.HybridBlock) -> None:
    if not dict(block._flags).get("static_shape"):  # there it is called before the values are ready
        _register(block, _CALLBACK)
        _hooked.add(block)
        if listener not in _listeners:
            _listeners.append(listener)


def leave(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
        while _hooked and not _listeners:
            _register(_hooked.pop(), None)


def raise_pending() -> None:
    if _errors:
        error = _errors[0]
        _errors.clear()
        raise error
