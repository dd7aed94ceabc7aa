"""Blocks, Parameters, and arrays that ask for a gradient."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from mxnet import gluon, nd

from gradwhy.observe.gluon import variables
from gradwhy.observe.gluon.arrays import arrays_in
from gradwhy.observe.gluon.collectors import events
from gradwhy.observe.gluon.hooks.wrapping import ARRAY_CLASSES, afterwards, replace
from gradwhy.observe.gluon.models import blocks_below, children, parameters_below
from gradwhy.observe.gluon.observer import Observer
from gradwhy.observe.hooks.patches import argument
from gradwhy.observe.source import sites

UNKNOWN_REQUEST = (
    "several backward passes go into one update, and all but the last are lost unless `attach_grad` was given "
    '"add"; call `watch()` before `attach_grad` to have that checked'
)


def _blocks(observer: Observer) -> None:
    registry = observer.registry

    def adding(*args: Any, **kwargs: Any) -> None:
        child = argument(args, kwargs, 1, "block")
        old = children(args[0]).get(argument(args, kwargs, 2, "name"))
        registry.place(child)
        if old is not None and old is not child:  # a block refers to itself, so it would linger as a model of its own
            for block in blocks_below(old):
                registry.modules.pop(block)

    def loading(block: gluon.Block, *_: object, **__: object) -> None:
        for parameter in parameters_below(block) if observer.evidence.time else ():
            if (weight := observer.events.parameter_changed(parameter)) is not None:
                weight.record.reloads += 1
        observer.before_loading()

    def adopt_copy(block: gluon.Block) -> None:
        registry.add_module(block)
        for parameter in parameters_below(block):
            observer.events.parameter_changed(parameter)

    def copied(block: gluon.Block, state: dict[str, object]) -> None:
        vars(block).update(state)
        observer.guard.run(adopt_copy, block)

    afterwards(observer, gluon.Block, "__init__", lambda _, block, *__: registry.add_module(block))
    afterwards(observer, gluon.Block, "__setattr__", lambda _, *args: observer.events.block_attribute_set(*args))
    observer.guard.wrap(gluon.Block, "register_child", adding)
    observer.guard.wrap(gluon.Block, "load_parameters", loading)
    observer.guard.patches.set(gluon.Block, "__setstate__", copied)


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
        given, live = arrays_in(argument(args, kwargs, 0, "data")), variables.of_parameter(parameter).array
        if given and live is not None:
            aliases.compared(live, given[0], "loaded")

    def loaded(_: None, parameter: gluon.Parameter, *__: object) -> None:
        variables.of_parameter(parameter).loaded_by = sites.here().path

    def gradient_read(parameter: gluon.Parameter, *_: object, **__: object) -> None:
        if (weight := log.weight_of(variables.of_parameter(parameter))) is not None:
            observer.tracker.gradient_read(weight)

    def taking(data: Callable[..., Any], parameter: gluon.Parameter, ctx: object = None) -> Any:
        caller: Any = sys._getframe(2)  # past the wrapper
        while caller.f_code is sys._getframe().f_code:  # another watcher's
            caller = caller.f_back.f_back
        if guard.is_users_file(caller.f_code.co_filename) and not aliases.is_spent((id(caller.f_code), caller.f_lasti)):
            guard.run(taken, parameter)
        return data(parameter, ctx)

    afterwards(observer, gluon.Parameter, "__setattr__", assigned)
    afterwards(observer, gluon.ParameterDict, "__setattr__", assigned)
    replace(observer, gluon.Parameter, "data", taking)
    guard.wrap(gluon.Parameter, "_init_impl", log.initialised)
    afterwards(observer, gluon.Parameter, "_load_init", loaded)
    guard.wrap(gluon.Parameter, "cast", log.cast)
    guard.wrap(gluon.Parameter, "set_data", setting)
    for name in ("grad", "list_grad"):
        guard.wrap(gluon.Parameter, name, gradient_read, unless=lambda: observer.stepping_trainer)
    guard.wrap(nd, "save", lambda *args, **kwargs: aliases.saving(argument(args, kwargs, 1, "data")))


def _bare_arrays(observer: Observer) -> None:
    guard, tracer, registry = observer.guard, observer.tracer, observer.registry

    def attaching(array: Any, *args: Any, **kwargs: Any) -> object:
        is_new = observer.tracing and variables.find(array) is None
        return array, argument(args, kwargs, 0, "grad_req"), tracer.source(array) if is_new else None

    def attached(token: Any, _: None, error: BaseException | None) -> None:
        array, request, past = token
        known = variables.find(array)
        if error is None and (known is None or known.parameter is None):
            variable = variables.of_bare(array)
            tracer.becoming_leaf(array, variable, past)
            weight = registry.add(variable)
            variable.replaces = weight.replaces = request != "add"
            variable.request_seen, weight.may_add = True, False

    def gradient_read(array: Any, gradient: Any) -> None:
        if gradient is not None and (variable := variables.find(array)) and (weight := registry.weights.get(variable)):
            variables.gradient_handed_out(gradient, variable)
            if weight.may_add and weight.overwritten:
                observer.recorder.note(UNKNOWN_REQUEST)
            observer.tracker.gradient_read(weight)

    def read_gradient(getter: Callable[[Any], Any], array: Any) -> Any:
        gradient = getter(array)
        guard.run(gradient_read, array, gradient)
        return gradient

    for kind in ARRAY_CLASSES:
        guard.wrap(kind, "attach_grad", attaching, attached)
        getter = vars(kind)["grad"].fget
        guard.patches.set(kind, "grad", property(functools.partial(read_gradient, getter), doc=getter.__doc__))


HOOKS = [_blocks, _parameters, _bare_arrays]
