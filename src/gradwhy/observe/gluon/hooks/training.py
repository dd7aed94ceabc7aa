"""Backward and the Trainer."""

import functools
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon, nd

from gradwhy.observe import sites, tracebacks
from gradwhy.observe.common.registry import outside_constructor
from gradwhy.observe.gluon import monitor, variables
from gradwhy.observe.gluon.hooks.wrapping import afterwards
from gradwhy.observe.gluon.observer import Backward, Observer
from gradwhy.observe.gluon.tracer import arrays_in
from gradwhy.observe.patches import argument

MODULE_API = "MXNet's Module and Executor API is not supported, so what it trains is not checked; Gluon is"


def install(observer: Observer) -> None:
    _backward(observer)
    _trainers(observer)
    _unsupported(observer)


def _backward(observer: Observer) -> None:
    def before(*args: Any, **kwargs: Any) -> Backward | None:
        return observer.before_backward(arrays_in(argument(args, kwargs, 0, "heads")), None, False)

    def before_grad(*args: Any, **kwargs: Any) -> Backward | None:
        roots, inputs = argument(args, kwargs, 0, "heads"), argument(args, kwargs, 1, "variables")
        return observer.before_backward(arrays_in(roots), arrays_in(inputs), argument(args, kwargs, 4, "create_graph"))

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
        given = argument(args, kwargs, 0, "arrays")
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

    afterwards(observer, gluon.Trainer, "__init__", built)
    afterwards(observer, mx.lr_scheduler.LRScheduler, "__init__", scheduler_built)
    guard.patches.set(mx.optimizer.Optimizer, "_get_lrs", _get_lrs)
    # Not `_update`: on several contexts the key-value store has made the update before it.
    guard.wrap(gluon.Trainer, "step", observer.before_step, observer.after_step)
    guard.wrap(gluon.Trainer, "update", observer.before_step, observer.after_step)
    guard.wrap(gluon.Trainer, "set_learning_rate", observer.rate_set)
    guard.wrap(gluon.utils, "clip_global_norm", clipping)
    guard.wrap(gluon.Parameter, "zero_grad", clearing, unless=lambda: not observer.pulse.looking)
    guard.wrap(gluon.ParameterDict, "zero_grad", clearing, unless=lambda: not observer.pulse.looking)


def _unsupported(observer: Observer) -> None:
    def executor_ran(*_: object, **__: object) -> None:
        if MODULE_API not in observer.evidence.unsupported:
            observer.evidence.unsupported.append(MODULE_API)
            observer.recorder.write()

    observer.guard.wrap(mx.executor.Executor, "backward", executor_ran)
