"""Optimizers, schedulers and scalers, and what is done to gradients before a step."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradwhy.observe import sites, tracebacks
from gradwhy.observe.patches import argument
from gradwhy.observe.torch import private
from gradwhy.observe.torch.cruise import FILLED, WAITING
from gradwhy.observe.torch.observer import Observer

# Classes with `param_groups`, `state`, `step` and `zero_grad` that are not torch's. Any other is seen as an update by
# hand, which finds the same stuck parameters, but cannot name the optimizer or its rate.
FOREIGN_OPTIMIZERS = {"fastai.optimizer": "Optimizer"}


def install(observer: Observer) -> None:
    _optimizers(observer)
    _clipping(observer)


def _optimizers(observer: Observer) -> None:
    guard, optimizers = observer.guard, observer.optimizers

    def group_added(args: tuple[Any, ...], _: object, error: BaseException | None) -> None:
        if error is None:
            optimizers.refresh(args[0], optimizers.stepper(args[0]))
            observer.optimizer_built()

    def scheduler_built(*args: Any, **kwargs: Any) -> None:
        optimizers.scheduler_built(args[0], argument(args, kwargs, 1, "optimizer"))

    def scaler_built(scaler: object, *_: object, **__: object) -> None:
        optimizers.scalers[scaler] = sites.here()

    guard.wrap(torch.optim.Optimizer, "add_param_group", after=group_added)
    guard.wrap(torch.optim.lr_scheduler.LRScheduler, "__init__", scheduler_built)
    guard.wrap(torch.optim.lr_scheduler.ReduceLROnPlateau, "__init__", scheduler_built)
    guard.wrap(torch.amp.GradScaler, "__init__", scaler_built)
    guard.wrap(torch.amp.GradScaler, "step", observer.stepping.before_scaled_step, observer.stepping.after_scaled_step)
    _clearing(observer, torch.optim.Optimizer)
    _clearing(observer, nn.Module)
    for module, name in FOREIGN_OPTIMIZERS.items():
        guard.patches.after_import(module, functools.partial(_foreign_optimizer, observer, name))
    guard.wrap(
        nn.Module,
        "named_parameters",
        optimizers.parameters_listed,
        unless=lambda: observer.cruise.phase == FILLED or observer.stepping.active or optimizers.settled,
    )
    guard.passing.add(optimizers.parameters_listed)
    before_step = guard.hook(observer.stepping.before_step, unless=observer.cruise.begins_step)
    after_step = guard.hook(observer.stepping.after_step, unless=observer.cruise.ends_step)
    guard.patches.on_undo(register_optimizer_step_pre_hook(before_step).remove)
    guard.patches.on_undo(register_optimizer_step_post_hook(after_step).remove)


def _foreign_optimizer(observer: Observer, name: str, module: ModuleType) -> None:
    def built(args: tuple[Any, ...], _: object, error: BaseException | None) -> None:
        if error is None:
            observer.optimizers.stepper(args[0])
            observer.optimizer_built()

    def before(*args: Any, **kwargs: Any) -> Any:
        observer.stepping.before_step(args[0], args, kwargs)
        return args[0]

    kind = getattr(module, name)
    observer.guard.wrap(kind, "__init__", after=built)
    observer.guard.wrap(kind, "step", before, observer.stepping.after_step)
    _clearing(observer, kind)


def _clearing(observer: Observer, owner: type) -> None:
    pulse = observer.pulse

    def before(*_: object, **__: object) -> bool | None:
        if pulse.clearing_all:
            return None
        pulse.clearing()
        pulse.clearing_all = True
        observer.expect_training()
        return True

    def after(*_: object) -> None:
        pulse.clearing_all = False

    observer.guard.wrap(owner, "zero_grad", before, after, unless=lambda: observer.cruise.phase == WAITING)


def _clipping(observer: Observer) -> None:
    def watched(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def clip(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            try:
                given = argument(args, kwargs, 0, "parameters")
                if isinstance(given, Iterator):
                    # Hand on an iterator of the same kind: torch warns about an empty generator.
                    is_generator, given = inspect.isgenerator(given), list(given)
                    again = (tensor for tensor in given) if is_generator else iter(given)
                    args, kwargs = ((again, *args[1:]), kwargs) if args else ((), {**kwargs, "parameters": again})
                if isinstance(given, Tensor | list | tuple):
                    tensors = [given] if isinstance(given, Tensor) else list(given)
                    if not observer.cruise.begins_clip(tensors):
                        observer.guard.run(observer.clippings.note, tensors)
                return tracebacks.call_as(sys._getframe(1), original, args, kwargs)
            except BaseException as error:
                tracebacks.drop_our_frames(error)
                raise
            finally:
                observer.cruise.ends_clip()

        private.never_compile(clip, callees=False)
        return clip

    for name in ("clip_grad_norm_", "clip_grad_value_"):
        clip = watched(getattr(nn.utils, name))
        observer.guard.patches.set(nn.utils, name, clip)
        observer.guard.patches.set(nn.utils.clip_grad, name, clip)
