"""Optimizers, their schedulers, and the clearing of gradients."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradwhy.observe.hooks.patches import argument
from gradwhy.observe.stepping import has_closure
from gradwhy.observe.torch import private
from gradwhy.observe.torch.observer import Observer
from gradwhy.observe.torch.turns import WAITING

# Classes with `param_groups`, `state`, `step` and `zero_grad` that are not torch's. Any other is seen as an update by
# hand, which finds the same stuck parameters, but cannot name the optimizer or its rate.
FOREIGN_OPTIMIZERS = {"fastai.optimizer": "Optimizer"}


def install(observer: Observer) -> None:
    guard, optimizers, turns = observer.guard, observer.optimizers, observer.fast_path.turns

    def group_added(args: tuple[Any, ...], _: object, error: BaseException | None) -> None:
        if error is None:
            optimizers.refresh(args[0], optimizers.state_of(args[0]))
            observer.optimizer_built()

    def scheduler_built(*args: Any, **kwargs: Any) -> None:
        optimizers.scheduler_built(args[0], argument(args, kwargs, 1, "optimizer"))

    def state_loaded(args: tuple[Any, ...], _: object, error: BaseException | None) -> None:
        if error is None:
            optimizers.state_loaded(args[0])

    guard.wrap(torch.optim.Optimizer, "add_param_group", after=group_added)
    guard.wrap(torch.optim.Optimizer, "load_state_dict", after=state_loaded)
    guard.wrap(torch.optim.lr_scheduler.LRScheduler, "__init__", scheduler_built)
    guard.wrap(torch.optim.lr_scheduler.ReduceLROnPlateau, "__init__", scheduler_built)
    _clearing(observer, torch.optim.Optimizer)
    _clearing(observer, nn.Module)
    for module, name in FOREIGN_OPTIMIZERS.items():
        guard.patches.after_import(module, functools.partial(_foreign_optimizer, observer, name))
    guard.wrap(
        nn.Module,
        "named_parameters",
        optimizers.parameters_listed,
        unless=lambda: turns.phase or observer.active_steps or optimizers.settled,
    )
    guard.passing.add(optimizers.parameters_listed)
    _steps(observer)


def _steps(observer: Observer) -> None:
    """As `guard.hook`, but the fast path comes before the guard."""
    guard, turns = observer.guard, observer.fast_path.turns

    def before_step(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_dynamo_compiling():
            return
        closure = (kwargs or len(args) > 1) and has_closure(args, kwargs)
        if not (turns.opens(optimizer) if closure else turns.begins_step(optimizer)):
            guard.run(observer.before_step, optimizer, args, kwargs)

    def after_step(optimizer: torch.optim.Optimizer, _: object, __: object) -> None:
        if not (is_dynamo_compiling() or turns.ends_step(optimizer)):
            guard.run(observer.after_step, optimizer)

    private.never_compile(has_closure, callees=True)
    private.never_compile(before_step, callees=False)
    private.never_compile(after_step, callees=False)
    guard.patches.on_undo(register_optimizer_step_pre_hook(before_step).remove)
    guard.patches.on_undo(register_optimizer_step_post_hook(after_step).remove)


def _foreign_optimizer(observer: Observer, name: str, module: ModuleType) -> None:
    def built(args: tuple[Any, ...], _: object, error: BaseException | None) -> None:
        if error is None:
            observer.optimizers.state_of(args[0])
            observer.optimizer_built()

    def before(*args: Any, **kwargs: Any) -> Any:
        observer.before_step(args[0], args, kwargs)
        return args[0]

    kind = getattr(module, name)
    observer.guard.wrap(kind, "__init__", after=built)
    observer.guard.wrap(kind, "step", before, observer.stepping.after_step)
    _clearing(observer, kind, sets_to_none=False)


def _clearing(observer: Observer, owner: type, sets_to_none: bool = True) -> None:
    tracker, turns = observer.tracker, observer.fast_path.turns

    def before(*args: Any, **kwargs: Any) -> bool | None:
        if tracker.clearing_all:
            return None
        if turns.phase != WAITING:
            observer.guard.do_first()
            tracker.clearing()
            observer.expect_training()
        tracker.clearing_all = True
        if sets_to_none and argument(args, kwargs, 1, "set_to_none") is not False:
            observer.mode.pass_over()  # no value changes, and the trace is spared three ops for each weight
        return True

    def after(*_: object) -> None:
        tracker.clearing_all = False
        observer.place_mode()

    observer.guard.passing |= {before, after}
    observer.guard.wrap(owner, "zero_grad", before, after, unless=lambda: turns.phase == WAITING and not turns.is_alert)
