"""Modules and parameters: their making, their attributes and their aliases."""

import copy
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gradwhy.observe.hooks import tracebacks
from gradwhy.observe.hooks.patches import argument
from gradwhy.observe.source import sites
from gradwhy.observe.torch import nodes, private, swaps
from gradwhy.observe.torch.collectors.events import resembles_freeze
from gradwhy.observe.torch.models import parameters_below
from gradwhy.observe.torch.observer import Observer

_BOOKKEEPING = (str, int, float, bool, type(None))


def _modules(observer: Observer) -> None:
    guard, registry, events = observer.guard, observer.registry, observer.events

    def built(module: nn.Module, *_: object, **__: object) -> None:
        registry.add_module(module)

    def added(*args: Any, **kwargs: Any) -> None:
        if (child := argument(args, kwargs, 2, "module")) is not None:
            registry.place(child)

    def loading(*args: Any, **kwargs: Any) -> None:
        observer.aliases.handed_over(argument(args, kwargs, 1, "state_dict"), "loaded")
        events.loading(args[0])
        observer.before_loading()

    def restored(args: tuple[Any, ...], *_: object) -> None:
        """A copy, or one that was unpickled."""
        registry.add_module(args[0])
        outside = itertools.takewhile(
            lambda frame: sites.kind_of(frame.f_code.co_filename) != sites.USER, sites.frames()
        )
        if any(frame.f_code is copy.copy.__code__ for frame in outside):
            observer.aliases.copied(args[0], list(parameters_below(args[0])))

    guard.wrap(nn.Module, "__init__", built)
    guard.wrap(nn.Module, "__setstate__", after=restored)
    guard.wrap(nn.Module, "add_module", added)
    guard.wrap(nn.Module, "load_state_dict", loading)

    def setting(original: Callable[..., None], module: nn.Module, name: str, value: Any) -> None:
        original(module, name, value)
        if name != "training":
            if type(value) in _BOOKKEEPING and not resembles_freeze(value, name):
                return  # as Lightning does several times in each step
            guard.run(events.module_attribute_set, module, name, value)
        elif value and not observer.evidence.backwards:
            guard.run(observer.expect_training)

    guard.patches.set(nn.Module, "__setattr__", guard.instead(nn.Module.__setattr__, setting))


def _parameter_creation(observer: Observer) -> None:
    guard = observer.guard

    def before(*args: Any, **kwargs: Any) -> tuple[object]:
        return (argument(args, kwargs, 1, "data"),)

    def wrapped(name: str) -> Callable[[Any, Any, BaseException | None], None]:
        def after(given: tuple[object], made: Any, _: BaseException | None) -> None:
            (data,) = given
            if not isinstance(made, Tensor) or not made.is_leaf:
                return
            if (sharded := private.sharded_original(next(sites.frames()))) is not None:
                observer.registry.stand_ins[made] = observer.registry.add(sharded)
                return
            if observer.tracing and isinstance(data, Tensor):
                observer.lineage.rewrap(name, data, made)
            if name == "Parameter":
                weight = observer.registry.add(made)
                weight.rewrapped |= isinstance(data, Tensor) and bool(nodes.node_of(data))
                if data is not None:
                    observer.aliases.given(made, data)

        return after

    new = guard.around(nn.Parameter.__new__, before, wrapped("Parameter"))
    guard.patches.set(nn.Parameter, "__new__", staticmethod(new))
    metaclass = type(torch.autograd.Variable)
    call = vars(metaclass).get("__call__", type.__call__)
    guard.patches.set(metaclass, "__call__", guard.around(call, before, wrapped("Variable")))


def _parameter_attributes(observer: Observer) -> None:
    guard, events, tracker = observer.guard, observer.events, observer.tracker
    set_attribute = nn.Parameter.__setattr__

    def gradient_set(tensor: Tensor, value: object) -> None:
        if observer.registry.stand_ins.get(tensor) is None and observer.backward is None:
            tracker.gradient_assigned(observer.registry.add(tensor), value)

    def __setattr__(tensor: Tensor, name: str, value: Any) -> None:
        try:
            set_attribute(tensor, name, value)
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise
        if name == "grad":
            if tracker.sampling and not tracker.clearing_all:
                guard.run(gradient_set, tensor, value)
        elif name == "data":
            guard.run(observer.aliases.given, tensor, value)
        elif resembles_freeze(value, name):
            guard.run(events.parameter_attribute_set, tensor, name, value)

    def trainability_set(args: tuple[Any, ...], *_: object) -> None:
        events.parameter_attribute_set(args[0], "requires_grad", None)

    private.never_compile(__setattr__, callees=True)
    guard.patches.set(nn.Parameter, "__setattr__", __setattr__)
    guard.wrap(nn.Parameter, "requires_grad_", after=trainability_set)


def _aliases(observer: Observer) -> None:
    guard, aliases = observer.guard, observer.aliases

    def watched(take: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def take_alias(tensor: Tensor) -> Tensor:
            if is_dynamo_compiling():
                return take(tensor)
            try:
                alias = take(tensor)
            except BaseException as error:
                tracebacks.drop_our_frames(error)
                raise
            caller = sys._getframe(1)
            while caller.f_code is sys._getframe().f_code and caller.f_back:  # another watcher's
                caller = caller.f_back
            code = caller.f_code
            if guard.is_users_file(code.co_filename) or code.co_name == private.STATE_DICT_FUNCTION:
                if not aliases.is_working_line((id(code), caller.f_lasti)):
                    guard.run(observer.alias_taken, tensor, alias)
            return alias

        private.never_compile(take_alias, callees=True)
        return take_alias

    def saving(*args: Any, **kwargs: Any) -> None:
        aliases.handed_over(argument(args, kwargs, 0, "obj"), "saved")

    data: Any = nn.Parameter.data
    guard.patches.set(nn.Parameter, "data", property(watched(data.__get__), data.__set__))
    guard.patches.set(nn.Parameter, "detach", functools.wraps(Tensor.detach)(watched(nn.Parameter.detach)))
    guard.wrap(torch, "save", saving)
    guard.patches.set(torch.serialization, "save", torch.save)  # pickle finds a function by its home module


def _tensor_swaps(observer: Observer) -> None:
    swaps.allow()
    observer.guard.wrap(torch.utils, "swap_tensors", lambda *_, **__: None)  # the fast path ends, and lets go too


HOOKS = [_modules, _parameter_creation, _parameter_attributes, _aliases, _tensor_swaps]
