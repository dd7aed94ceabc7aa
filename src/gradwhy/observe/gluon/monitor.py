"""MXNet's op hook, which shows the values inside a cached op, forward and backward, and leaves them as they are."""

import ctypes
from collections.abc import Callable

from mxnet import base, gluon, nd

from gradwhy.observe.gluon.arrays import Array
from gradwhy.observe.weak import WeakIdMap

Listener = Callable[[str, Array], object]

_listeners: list[Listener] = []
_twins: WeakIdMap[tuple[nd.CachedOp, nd.CachedOp]] = WeakIdMap()  # by block
_errors: list[BaseException] = []


def _heard(name: bytes, _: bytes, handle: int, __: object) -> None:
    try:
        array = nd.sparse._ndarray_cls(base.NDArrayHandle(handle), writable=False)  # ours to free
        for listener in _listeners:
            listener(name.decode(), array)
    except BaseException as error:  # C would print it and go on, and it may be Ctrl-C or the failure of the user's op
        _errors.append(error)


_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)(_heard)


def listen(listener: Listener, block: gluon.HybridBlock, static_too: bool) -> nd.CachedOp:
    """The cached op to call. A hook can never be taken off, so it is put on a twin, which runs in the block's place."""
    if block._callback or (dict(block._flags).get("static_alloc") and not static_too):  # the user's own hook stays
        return block._cached_op
    original, twin = _twins.get(block) or (None, None)
    if original is not block._cached_op:
        roles = [is_data for is_data, _ in block._cached_op_args]
        data, weights = ([index for index, role in enumerate(roles) if role == wanted] for wanted in (True, False))
        flags = [flag for flag in block._flags if flag[0] != "static_shape"]  # which calls the hook too early
        twin = nd.CachedOp(block._cached_graph[1], [("data_indices", data), ("param_indices", weights), *flags])
        base.check_call(base._LIB.MXCachedOpRegisterOpHook(twin.handle, _CALLBACK, ctypes.c_int(0)))
        _twins[block] = block._cached_op, twin
    if listener not in _listeners:
        _listeners.append(listener)
    return twin


def leave(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
    if not _listeners:
        _twins.clear()


def raise_pending() -> None:
    if _errors:
        error = _errors[0]
        _errors.clear()
        raise error
