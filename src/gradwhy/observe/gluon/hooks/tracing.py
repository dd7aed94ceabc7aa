"""Ops, one by one and in cached graphs."""

import functools
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon, nd

from gradwhy.observe.gluon import engine, monitor
from gradwhy.observe.gluon.hooks.wrapping import ARRAY_CLASSES, afterwards, is_traced, replace
from gradwhy.observe.gluon.observer import Observer
from gradwhy.observe.source import sites


def _ops(observer: Observer) -> None:
    guard, tracer = observer.guard, observer.tracer

    def invoking(invoke: Any, handle: int, inputs: Any, keys: Any, values: Any, out: Any, *flags: bool) -> Any:
        with engine.no_fork():
            inputs = (guard.run(observer.inputs_for, inputs) if out is None else None) or inputs
            result = invoke(handle, inputs, keys, values, out, *flags)
            passed_on = guard.run(tracer.invoked, handle, inputs, dict(zip(keys, values, strict=True)), out, result)
        return result if passed_on is None else passed_on

    def viewing(name: str, view: Any, array: Any, /, *args: Any, **kwargs: Any) -> Any:
        (array,) = (guard.run(observer.inputs_for, [array]) if name != "same" else None) or [array]
        result = view(array, *args, **kwargs)
        guard.run(tracer.viewed, name, array, result)
        return result

    def called(name: str, result: object, *inputs: object) -> None:
        tracer.applied(name, inputs, [result])

    def detached(result: Any, array: Any) -> None:
        if observer.tracing and not (tracer.depth or observer.stepping_trainer or observer.backward):
            tracer.detached(array, result)
        observer.aliases.detached(array, result)

    def left(values: Any, array: Any) -> None:
        tracer.left(array, values)
        observer.aliases.read(array)

    def applying(apply: Any, function: autograd.Function, *inputs: Any) -> Any:
        tracer.depth += 1
        try:
            result = apply(function, *inputs)
        finally:
            tracer.depth -= 1
        traced = tracer.allowance > 0 and is_traced(observer)
        passed_on = guard.run(tracer.applied, type(function).__name__, inputs, result) if traced else None
        return result if passed_on is None else passed_on

    replace(observer, nd.register, "_imperative_invoke", invoking, traced=True)
    replace(observer, autograd.Function, "__call__", applying)
    views = {"reshape": "reshape", "__getitem__": "getitem", "as_np_ndarray": "same", "as_nd_ndarray": "same"}
    for kind in ARRAY_CLASSES:
        for method in views.keys() & vars(kind):
            replace(observer, kind, method, functools.partial(viewing, views[method]), traced=True)
        afterwards(observer, kind, "detach", detached)
    afterwards(observer, nd.NDArray, "asnumpy", left, traced=True)
    afterwards(observer, nd.NDArray, "_sync_copyfrom", lambda _, array, *__: tracer.filled(array), traced=True)
    for method, name in {"zeros": "zero", "tensordot": "matmul"}.items():  # the two that take a way of their own into C
        afterwards(observer, nd.numpy._api_internal, method, functools.partial(called, name), traced=True)


def _cached_ops(observer: Observer) -> None:
    guard, tracer, graphs = observer.guard, observer.tracer, observer.graphs

    def calling(call: Any, cached: Any, *inputs: Any, **kwargs: Any) -> Any:
        if (block := guard.run(_calling_block)) is None:
            return call(cached, *inputs, **kwargs)
        cached = guard.run(tracer.before_cached, block) or cached
        given = guard.run(observer.inputs_for, inputs) or inputs
        result = call(cached, *given, **kwargs)
        monitor.raise_pending()
        guard.run(tracer.after_cached, block, given, result)
        return result

    replace(observer, nd.CachedOp, "__call__", calling, traced=True)
    guard.wrap(gluon.HybridBlock, "_get_graph", graphs.begin, graphs.end)
    guard.wrap(mx.symbol.register, "_symbol_creator", graphs.made)
    for name in ("load", "load_json"):
        guard.wrap(mx.symbol, name, after=graphs.loaded)


def _calling_block() -> gluon.HybridBlock | None:
    frame = next(sites.frames())
    return frame.f_locals.get("self") if frame.f_code.co_name == "_call_cached_op" else None


HOOKS = [_ops, _cached_ops]
