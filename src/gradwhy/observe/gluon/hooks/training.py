"""Backward and the Trainer."""

from typing import Any

import mxnet as mx
from mxnet import autograd, gluon, nd

from gradwhy.observe.collector import Backward
from gradwhy.observe.gluon import monitor
from gradwhy.observe.gluon.arrays import arrays_in
from gradwhy.observe.gluon.hooks.wrapping import afterwards, replace
from gradwhy.observe.gluon.observer import Observer
from gradwhy.observe.hooks.patches import argument
from gradwhy.observe.source import sites

MODULE_API = "MXNet's Module and Executor API is not supported, so what it trains is not checked; Gluon is"


def _backward(observer: Observer) -> None:
    def before(*args: Any, **kwargs: Any) -> Backward | None:
        return observer.before_backward(arrays_in(argument(args, kwargs, 0, "heads")), None, False)

    def before_grad(*args: Any, **kwargs: Any) -> Backward | None:
        roots, inputs = argument(args, kwargs, 0, "heads"), argument(args, kwargs, 1, "variables")
        if backward := observer.before_backward(arrays_in(roots), arrays_in(inputs), True):
            backward.keeps_graph = argument(args, kwargs, 4, "create_graph")
        return backward

    def raising_pending(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        monitor.raise_pending()
        return result

    for owner, name in ((nd.NDArray, "backward"), (autograd, "backward"), (autograd, "grad")):
        observer.guard.wrap(owner, name, before_grad if name == "grad" else before, observer.after_backward)
        replace(observer, owner, name, raising_pending)

    def untraced() -> bool:
        return observer.tracer.allowance <= 0

    observer.guard.wrap(autograd._RecordingStateScope, "__enter__", observer.events.scope_entered, unless=untraced)
    observer.guard.wrap(autograd._RecordingStateScope, "__exit__", observer.events.scope_left, unless=untraced)


def _trainers(observer: Observer) -> None:
    guard = observer.guard

    def built(_: None, trainer: gluon.Trainer, *__: object) -> None:
        observer.view_of(trainer)
        observer.optimizer_built()

    def scheduler_built(_: None, scheduler: object, *__: object) -> None:
        observer.schedulers[scheduler] = sites.here().outside(scheduler, "__init__")

    def clearing(*_: object) -> None:
        observer.tracker.clearing()

    def getting_rates(get_rates: Any, algorithm: Any, indices: list[int]) -> Any:
        rates = get_rates(algorithm, indices)
        if observer.stepping_trainer is not None and algorithm.lr_scheduler is not None and rates:
            if multiplier := getattr(algorithm.param_dict.get(indices[0]), "lr_mult", 1.0):
                observer.stepping_trainer.scheduled_rate = rates[0] / multiplier
        return rates

    afterwards(observer, gluon.Trainer, "__init__", built)
    afterwards(observer, gluon.Trainer, "_init_params", lambda *_: observer.catch_up())
    afterwards(observer, mx.lr_scheduler.LRScheduler, "__init__", scheduler_built)
    replace(observer, mx.optimizer.Optimizer, "_get_lrs", getting_rates)
    # Not `_update`: on several contexts the key-value store has made the update before it.
    guard.wrap(gluon.Trainer, "step", observer.before_step, observer.after_step)
    guard.wrap(gluon.Trainer, "update", observer.before_step, observer.after_step)
    guard.wrap(gluon.Trainer, "set_learning_rate", observer.rate_set)
    for owner in (gluon.Parameter, gluon.ParameterDict):
        guard.wrap(owner, "zero_grad", clearing, unless=lambda: not observer.tracker.sampling)


def _unsupported(observer: Observer) -> None:
    def executor_ran(*_: object, **__: object) -> None:
        if MODULE_API not in observer.evidence.unsupported:
            observer.evidence.unsupported.append(MODULE_API)
            observer.recorder.write()

    observer.guard.wrap(mx.executor.Executor, "backward", executor_ran)


HOOKS = [_backward, _trainers, _unsupported]
