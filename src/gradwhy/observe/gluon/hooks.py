"""Every place at which gradwhy attaches itself to MXNet. All of it can be undone."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon, nd

from gradwhy.observe import sites, tracebacks
from gradwhy.observe.common.registry import outside_constructor
from gradwhy.observe.gluon import events, monitor, variables
from gradwhy.observe.gluon.observer import Backward, Observer
from gradwhy.observe.gluon.survey import blocks_below, children, parameters_below
from gradwhy.observe.gluon.tracer import arrays_in

MODULE_API = "MXNet's Module and Executor API is not supported, so what it trains is not checked; Gluon is"
ARRAY_CLASSES = (nd.NDArray, mx.np.ndarray)


def attach(observer: Observer) -> None:
    try:
        for install in (_backward, _trainers, _blocks, _parameters, _bare_arrays, _ops, _cached_ops, _unsupported):
            install(observer)
        observer.start()
    except BaseException:
        observer.stop()
        raise


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str) -> Any:
    return args[index] if len(args) > index else kwargs.get(name)


def _afterwards(observer: Observer, owner: Any, name: str, action: Callable[..., object], traced: bool = False) -> None:
    """`action` gets the result, and then the positional arguments, of each call that succeeds."""
    original, guard, tracer = getattr(owner, name), observer.guard, observer.tracer

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            result = original(*args, **kwargs)
            if not traced or (tracer.allowance > 0 and _is_traced(observer)):
                guard.run(action, result, *args)
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise
        return result

    guard.patches.set(owner, name, wrapper)


def _is_traced(observer: Observer) -> bool:
    return not (observer.tracer.depth or observer.stepper or observer.backward or observer.guard.thread.busy)


def _defining(name: str) -> list[type]:
    return [kind for kind in ARRAY_CLASSES if name in vars(kind)]


def _backward(observer: Observer) -> None:
    def before(*args: Any, **kwargs: Any) -> Backward | None:
        return observer.before_backward(arrays_in(_argument(args, kwargs, 0, "heads")), None, False)

    def before_grad(*args: Any, **kwargs: Any) -> Backward | None:
        roots, inputs = _argument(args, kwargs, 0, "heads"), _argument(args, kwargs, 1, "variables")
        return observer.before_backward(arrays_in(roots), arrays_in(inputs), _argument(args, kwargs, 4, "create_graph"))

    for owner, name, start in [
        (nd.NDArray, "backward", before),
        (autograd, "backward", before),
        (autograd, "grad", before_grad),
    ]:
        observer.guard.wrap(owner, name, start, observer.after_backward)
        _raising_pending(observer, owner, name)

    def untraced() -> bool:
        return observer.tracer.allowance <= 0

    observer.guard.wrap(autograd._RecordingStateScope, "__enter__", observer.events.scope_entered, unless=untraced)
    observer.guard.wrap(autograd._RecordingStateScope, "__exit__", observer.events.scope_left, unless=untraced)


def _raising_pending(observer: Observer, owner: Any, name: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            result = original(*args, **kwargs)
            monitor.raise_pending()
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise
        return result

    observer.guard.patches.set(owner, name, wrapper)


def _trainers(observer: Observer) -> None:
    guard = observer.guard

    def built(_: None, trainer: gluon.Trainer, *__: object) -> None:
        observer.view_of(trainer)
        observer.optimizer_built()

    def scheduler_built(_: None, scheduler: object, *__: object) -> None:
        observer.schedulers[scheduler] = outside_constructor(sites.here(), scheduler)

    def clipping(*args: Any, **kwargs: Any) -> None:
        given = _argument(args, kwargs, 0, "arrays")
        if isinstance(given, list | tuple):
            observer.clippings.note([variables.find_by_gradient(array) or array for array in arrays_in(given)])

    def clearing(*_: object) -> None:
        observer.pulse.clearing()

    get_rates = mx.optimizer.Optimizer._get_lrs

    @functools.wraps(get_rates)
    def _get_lrs(algorithm: Any, indices: list[int]) -> Any:
        rates = get_rates(algorithm, indices)
        if observer.stepper is not None and algorithm.lr_scheduler is not None and rates:
            if multiplier := getattr(algorithm.param_dict.get(indices[0]), "lr_mult", 1.0):
                observer.stepper.scheduled_rate = rates[0] / multiplier
        return rates

    _afterwards(observer, gluon.Trainer, "__init__", built)
    _afterwards(observer, mx.lr_scheduler.LRScheduler, "__init__", scheduler_built)
    guard.patches.set(mx.optimizer.Optimizer, "_get_lrs", _get_lrs)
    # Not `_update`: on several contexts the key-value store has made the update before it.
    guard.wrap(gluon.Trainer, "step", observer.before_step, observer.after_step)
    guard.wrap(gluon.Trainer, "update", observer.before_step, observer.after_step)
    guard.wrap(gluon.Trainer, "set_learning_rate", observer.rate_set)
    guard.wrap(gluon.utils, "clip_global_norm", clipping)
    guard.wrap(gluon.Parameter, "zero_grad", clearing, unless=lambda: not observer.pulse.looking)
    guard.wrap(gluon.ParameterDict, "zero_grad", clearing, unless=lambda: not observer.pulse.looking)


def _blocks(observer: Observer) -> None:
    registry = observer.registry

    def built(_: None, block: gluon.Block, *__: object) -> None:
        registry.add_module(block)

    def assigned(_: None, block: gluon.Block, name: str, value: object) -> None:
        observer.events.block_attribute_set(block, name, value)

    def adding(*args: Any, **kwargs: Any) -> None:
        child = _argument(args, kwargs, 1, "block")
        old = children(args[0]).get(_argument(args, kwargs, 2, "name"))
        registry.place(child)
        if old is not None and old is not child:  # a block refers to itself, so it would linger as a model of its own
            for block in blocks_below(old):
                registry.modules.pop(block)

    def loading(block: gluon.Block, *_: object, **__: object) -> None:
        for parameter in parameters_below(block) if observer.evidence.time else ():
            if (weight := observer.events.parameter_changed(parameter)) is not None:
                weight.record.reloads += 1
        observer.before_loading()

    def copied(block: gluon.Block, state: dict[str, object]) -> None:
        vars(block).update(state)
        observer.guard.run(_adopt_copy, observer, block)

    _afterwards(observer, gluon.Block, "__init__", built)
    _afterwards(observer, gluon.Block, "__setattr__", assigned)
    observer.guard.wrap(gluon.Block, "register_child", adding)
    observer.guard.wrap(gluon.Block, "load_parameters", loading)
    observer.guard.patches.set(gluon.Block, "__setstate__", copied)


def _adopt_copy(observer: Observer, block: gluon.Block) -> None:
    observer.registry.add_module(block)
    for parameter in parameters_below(block):
        observer.events.parameter_changed(parameter)


def _parameters(observer: Observer) -> None:
    guard, log, aliases = observer.guard, observer.events, observer.aliases

    def assigned(_: None, owner: Any, name: str, value: object) -> None:
        if name in events.STATE:
            if "init" in vars(owner):  # the last thing that its constructor sets
                log.parameter_changed(owner)
        elif name == "init":
            log.parameter_changed(owner)
        elif events.resembles_freeze(name) and not (name == "grad_req" and isinstance(owner, gluon.Parameter)):
            log.attempted(owner, name, value)

    def taken(parameter: gluon.Parameter) -> None:
        if variables.is_weight(parameter):
            where = sites.here()
            aliases.taken(variables.of_parameter(parameter), where)
            observer.wake(where)

    def setting(parameter: gluon.Parameter, *args: Any, **kwargs: Any) -> None:
        given, live = arrays_in(_argument(args, kwargs, 0, "data")), variables.of_parameter(parameter).array
        if given and live is not None:
            aliases.compared(live, given[0], "loaded")

    def gradient_read(_: object, parameter: gluon.Parameter, *__: object) -> None:
        if (weight := log.weight_of(variables.of_parameter(parameter))) is not None:
            observer.pulse.gradient_read(weight)

    data = gluon.Parameter.data

    @functools.wraps(data)
    def data_of(parameter: gluon.Parameter, ctx: object = None) -> Any:
        try:
            caller = _caller()
            if sites.kind_of(caller.f_code.co_filename) == sites.USER:
                if not aliases.is_spent((id(caller.f_code), caller.f_lasti)):
                    guard.run(taken, parameter)
            return data(parameter, ctx)
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise

    def outside_steps() -> bool:
        return observer.stepper is not None

    _afterwards(observer, gluon.Parameter, "__setattr__", assigned)
    _afterwards(observer, gluon.ParameterDict, "__setattr__", assigned)
    guard.patches.set(gluon.Parameter, "data", data_of)
    guard.wrap(gluon.Parameter, "_init_impl", log.initialised)
    guard.wrap(gluon.Parameter, "cast", log.cast)
    guard.wrap(gluon.Parameter, "set_data", setting)
    for name in ("grad", "list_grad"):
        guard.wrap(gluon.Parameter, name, functools.partial(gradient_read, None), unless=outside_steps)
    guard.wrap(nd, "save", lambda *args, **kwargs: aliases.saving(_argument(args, kwargs, 1, "data")))


def _caller() -> Any:
    frame: Any = sys._getframe(2)
    while frame.f_code is sys._getframe(1).f_code:  # another watcher's
        frame = frame.f_back
    return frame


def _bare_arrays(observer: Observer) -> None:
    guard, tracer, registry = observer.guard, observer.tracer, observer.registry

    def attaching(array: Any, *args: Any, **kwargs: Any) -> object:
        is_new = observer.tracing and variables.find(array) is None
        return array, _argument(args, kwargs, 0, "grad_req"), tracer.source(array) if is_new else None

    def attached(token: Any, _: None, error: BaseException | None) -> None:
        array, request, past = token
        known = variables.find(array)
        if error is None and (known is None or known.parameter is None):
            variable = variables.of_bare(array)
            tracer.becoming_leaf(array, variable, past)
            variable.replaces = registry.add(variable).replaces = request != "add"

    def gradient_read(array: Any, gradient: Any) -> None:
        if gradient is not None and (variable := variables.find(array)) and (weight := registry.weights.get(variable)):
            variables.gradient_handed_out(gradient, variable)
            observer.pulse.gradient_read(weight)

    def watched(getter: Callable[[Any], Any]) -> property:
        def grad(array: Any) -> Any:
            gradient = getter(array)
            guard.run(gradient_read, array, gradient)
            return gradient

        return property(grad, doc=getter.__doc__)

    for kind in ARRAY_CLASSES:
        guard.wrap(kind, "attach_grad", attaching, attached)
        guard.patches.set(kind, "grad", watched(vars(kind)["grad"].fget))


def _ops(observer: Observer) -> None:
    guard, tracer = observer.guard, observer.tracer
    invoke = nd.register._imperative_invoke

    @functools.wraps(invoke)
    def _imperative_invoke(handle: int, inputs: Any, keys: Any, values: Any, out: Any, *flags: bool) -> Any:
        try:
            if tracer.allowance <= 0 or not _is_traced(observer):
                return invoke(handle, inputs, keys, values, out, *flags)
            inputs = (guard.run(observer.inputs_for, inputs) if out is None else None) or inputs
            result = invoke(handle, inputs, keys, values, out, *flags)
            passed_on = guard.run(tracer.invoked, handle, inputs, dict(zip(keys, values, strict=True)), out, result)
            return result if passed_on is None else passed_on
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise

    def viewed(name: str, result: object, array: Any, *_: object) -> None:
        tracer.viewed(name, array, result)

    def called(name: str, result: object, *inputs: object) -> None:
        tracer.applied(name, inputs, [result])

    def detached(result: Any, array: Any) -> None:
        tracer.detached("detach", array, result)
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
            traced = tracer.allowance > 0 and _is_traced(observer)
            passed_on = guard.run(tracer.applied, type(function).__name__, inputs, result) if traced else None
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise
        return result if passed_on is None else passed_on

    guard.patches.set(nd.register, "_imperative_invoke", _imperative_invoke)
    views = {"reshape": "reshape", "__getitem__": "getitem", "as_np_ndarray": "same", "as_nd_ndarray": "same"}
    for method, name in views.items():
        for kind in _defining(method):
            _afterwards(observer, kind, method, functools.partial(viewed, name), traced=True)
    for kind in ARRAY_CLASSES:
        _afterwards(observer, kind, "detach", detached, traced=True)
    _afterwards(observer, nd.NDArray, "asnumpy", left, traced=True)
    _afterwards(observer, nd.NDArray, "_sync_copyfrom", lambda _, array, *__: tracer.filled(array), traced=True)
    for method, name in {"zeros": "zero", "tensordot": "matmul"}.items():  # the two that take a way of their own into C
        _afterwards(observer, nd.numpy._api_internal, method, functools.partial(called, name), traced=True)
    guard.patches.set(autograd.Function, "__call__", __call__)


def _cached_ops(observer: Observer) -> None:
    guard, tracer, graphs = observer.guard, observer.tracer, observer.graphs
    call = nd.CachedOp.__call__

    @functools.wraps(call)
    def __call__(cached: Any, *inputs: Any, **kwargs: Any) -> Any:
        try:
            if tracer.allowance <= 0 or not _is_traced(observer) or (block := guard.run(_calling_block)) is None:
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


def _unsupported(observer: Observer) -> None:
    def executor_ran(*_: object, **__: object) -> None:
        if MODULE_API not in observer.evidence.unsupported:
            observer.evidence.unsupported.append(MODULE_API)
            observer.recorder.write()

    observer.guard.wrap(mx.executor.Executor, "backward", executor_ran)
