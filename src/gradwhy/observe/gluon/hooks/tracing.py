"""Ops, one by one and in cached graphs."""

import functools
from collections.abc import Callable
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon, nd

from gradwhy.observe import sites, tracebacks
from gradwhy.observe.gluon import monitor
from gradwhy.observe.gluon.hooks.wrapping import ARRAY_CLASSES, afterwards, is_traced
from gradwhy.observe.gluon.observer import Observer


def install(observer: Observer) -> None:
    _ops(observer)
    _cached_ops(observer)


def _ops(observer: Observer) -> None:
    guard, tracer = observer.guard, observer.tracer
    invoke = nd.register._imperative_invoke

    @functools.wraps(invoke)
    def _imperative_invoke(handle: int, inputs: Any, keys: Any, values: Any, out: Any, *flags: bool) -> Any:
        try:
            if tracer.allowance <= 0 or not is_traced(observer):
                return invoke(handle, inputs, keys, values, out, *flags)
            inputs = (guard.run(observer.inputs_for, inputs) if out is None else None) or inputs
            result = invoke(handle, inputs, keys, values, out, *flags)
            passed_on = guard.run(tracer.invoked, handle, inputs, dict(zip(keys, values, strict=True)), out, result)
            return result if passed_on is None else passed_on
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise

    def viewing(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def view(array: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                if tracer.allowance <= 0 or not is_traced(observer):
                    return original(array, *args, **kwargs)
                (array,) = (guard.run(observer.inputs_for, [array]) if name != "same" else None) or [array]
                result = original(array, *args, **kwargs)
                guard.run(tracer.viewed, name, array, result)
            except BaseException as error:
                tracebacks.drop_our_frames(error)
                raise
            return result

        return view

    def called(name: str, result: object, *inputs: object) -> None:
        tracer.applied(name, inputs, [result])

    def detached(result: Any, array: Any) -> None:
        if observer.tracing and not (tracer.depth or observer.stepper or observer.backward):
            tracer.detached(array, result)
        observer.aliases.detached(array, result)

    def left(values: Any, array: Any) -> None:
        tracer.left(array, values)
        observer.aliases.read(array)

    apply = autograd.Function.__call__

    @functools.wraps(apply)
    def __call__(function: autograd.Function, *inputs: Any) -> Any:
        try:
            tracer.depth += 1
            try:
                result = apply(function, *inputs)
            finally:
                tracer.depth -= 1
            traced = tracer.allowance > 0 and is_traced(observer)
            passed_on = guard.run(tracer.applied, type(function).__name__, inputs, result) if traced else None
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise
        return result if passed_on is None else passed_on

    guard.patches.set(nd.register, "_imperative_invoke", _imperative_invoke)
    views = {"reshape": "reshape", "__getitem__": "getitem", "as_np_ndarray": "same", "as_nd_ndarray": "same"}
    for method, name in views.items():
        for kind in _defining(method):
            guard.patches.set(kind, method, viewing(name, vars(kind)[method]))
    for kind in ARRAY_CLASSES:
        afterwards(observer, kind, "detach", detached)
    afterwards(observer, nd.NDArray, "asnumpy", left, traced=True)
    afterwards(observer, nd.NDArray, "_sync_copyfrom", lambda _, array, *__: tracer.filled(array), traced=True)
    for method, name in {"zeros": "zero", "tensordot": "matmul"}.items():  # the two that take a way of their own into C
        afterwards(observer, nd.numpy._api_internal, method, functools.partial(called, name), traced=True)
    guard.patches.set(autograd.Function, "__call__", __call__)


def _defining(name: str) -> list[type]:
    return [kind for kind in ARRAY_CLASSES if name in vars(kind)]


def _cached_ops(observer: Observer) -> None:
    guard, tracer, graphs = observer.guard, observer.tracer, observer.graphs
    call = nd.CachedOp.__call__

    @functools.wraps(call)
    def __call__(cached: Any, *inputs: Any, **kwargs: Any) -> Any:
        try:
            if tracer.allowance <= 0 or not is_traced(observer) or (block := guard.run(_calling_block)) is None:
                return call(cached, *inputs, **kwargs)
            cached = guard.run(tracer.before_cached, block) or cached
            given = guard.run(observer.inputs_for, inputs) or inputs
            result = call(cached, *given, **kwargs)
            monitor.raise_pending()
            guard.run(tracer.after_cached, block, given, result)
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise
        return result

    guard.patches.set(nd.CachedOp, "__call__", __call__)
    guard.wrap(gluon.HybridBlock, "_get_graph", graphs.begin, graphs.end)
    guard.wrap(mx.symbol.register, "_symbol_creator", graphs.made)
    for name in ("load", "load_json"):
        guard.wrap(mx.symbol, name, after=graphs.loaded)


def _calling_block() -> gluon.HybridBlock | None:
    frame = next(sites.frames())
    return frame.f_locals.get("self") if frame.f_code.co_name == "_call_cached_op" else None
