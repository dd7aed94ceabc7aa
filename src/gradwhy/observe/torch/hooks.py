"""Every place at which gradwhy attaches itself to torch. All of it can be undone."""

import copy
import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradwhy.observe import names, sites, tracebacks
from gradwhy.observe.common.registry import Weight
from gradwhy.observe.torch import mode, ops, private, probes
from gradwhy.observe.torch.cruise import IN_BACKWARD, IN_STEP, WAITING
from gradwhy.observe.torch.events import parameters_below, resembles_freeze
from gradwhy.observe.torch.observer import Backward, Observer
from gradwhy.observe.torch.tracer import tensors_in

# Classes with `param_groups`, `state`, `step` and `zero_grad` that are not torch's. Any other is seen as an update by
# hand, which finds the same stuck parameters, but cannot name the optimizer or its rate.
FOREIGN_OPTIMIZERS = {"fastai.optimizer": "Optimizer"}


def install(observer: Observer) -> None:
    for attach in (
        _backward,
        _functional_gradients,
        _scripted_functions,
        _optimizers,
        _data_parallel,
        _clipping,
        _modules,
        _parameter_creation,
        _parameter_attributes,
        _aliases,
        _grad_mode,
        _tensor_swaps,
    ):
        attach(observer)
    _compiler(observer)
    mode.hide(observer.mode, observer.guard, observer.place_mode)


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str) -> Any:
    return args[index] if len(args) > index else kwargs.get(name)


def _backward(observer: Observer) -> None:
    def start(roots_name: str, inputs_index: int, returns: bool) -> Callable[..., Backward | None]:
        def before(*args: Any, **kwargs: Any) -> Backward | None:
            inputs = _argument(args, kwargs, inputs_index, "inputs")
            if isinstance(inputs, dict):
                inputs = list(inputs.values())
            elif isinstance(inputs, Iterator):  # reading it would use it up; the graph's leaves stand in for it
                inputs = None
            roots = tensors_in([_argument(args, kwargs, 0, roots_name)])
            return observer.before_backward(roots, None if inputs is None else tensors_in([inputs]), returns)

        return before

    guard, cruise = observer.guard, observer.cruise
    original: Any = Tensor.backward
    watched = guard.around(original, start("self", 4, returns=False), observer.after_backward)

    def cruise_ended(loss: Tensor, error: BaseException | None) -> None:
        backward, cruise.handed_over = cruise.handed_over, None
        if backward is not None:
            backward.roots = [loss]
            observer.after_backward(backward, None, error)

    @functools.wraps(original)
    def backward(loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(loss, *args, **kwargs)
        try:
            if args or kwargs or not cruise.begins_backward(loss, sys._getframe(1)):
                return watched(loss, *args, **kwargs)
            try:
                original(loss)
            except BaseException as error:
                guard.run(cruise_ended, loss, error)
                raise
            if not cruise.ends_backward():
                guard.run(cruise_ended, loss, None)
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise

    private.never_compile(backward, callees=False)
    guard.patches.set(Tensor, "backward", backward)

    def nested() -> bool:
        if cruise.phase == IN_BACKWARD:
            return True
        return observer.backward is not None and observer.backward.thread == threading.get_ident()

    observer.guard.wrap(torch.autograd, "backward", start("tensors", 5, returns=False), observer.after_backward, nested)
    grad = observer.guard.around(torch.autograd.grad, start("outputs", 1, returns=True), observer.after_backward)

    @functools.wraps(grad)
    def grad_of_listed_inputs(*args: Any, **kwargs: Any) -> Any:
        try:
            if len(args) > 1 and inspect.isgenerator(args[1]):  # `model.parameters()`, which torch would list too
                args = (args[0], tuple(args[1]), *args[2:])
            return grad(*args, **kwargs)
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise

    private.never_compile(grad_of_listed_inputs, callees=False)
    observer.guard.patches.set(torch.autograd, "grad", grad_of_listed_inputs)


def _functional_gradients(observer: Observer) -> None:
    """`torch.func.grad` of a dict of weights, which the loop may replace at every step, counts as a backward."""
    registry = observer.registry
    by_position: dict[tuple[object, ...], Weight] = {}

    def before(_: object, position: object, __: object, args: tuple[Any, ...], ___: object) -> Backward | None:
        given = args[position] if type(position) is int and position < len(args) else None
        named = names.items("", given)
        if not named or not all(isinstance(tensor, Tensor) and tensor.is_leaf for _, tensor in named):
            return None  # a lone tensor is an input, and a computed one belongs to an inner loop
        tensors, path = tensors_in(tensor for _, tensor in named), sites.here().path
        if any(observer.aliases.owner(tensor) for tensor in tensors) or observer.evidence.optimizers:
            return None  # they stand for a module's parameters, which are seen when they step
        for (name, _), tensor in zip(named, tensors, strict=True):
            if (known := by_position.get((path, name))) is not None and registry.weights.get(tensor) is None:
                registry.succeed(known, tensor)
            weight = by_position[path, name] = registry.add(tensor)
            weight.functional = True
        return observer.before_backward([], tensors, returns=True)

    def after(backward: Backward, result: Any, error: BaseException | None) -> None:
        observer.after_backward(backward, result and result[0], error)

    if private.FUNCTIONAL not in private.LOST:
        observer.guard.wrap(*private.functional_gradient(), before, after)


def _scripted_functions(observer: Observer) -> None:
    """A TorchScript function counts as one op."""

    def before(function: Any, *args: Any, **kwargs: Any) -> object:
        spec = ops.Spec(None)
        spec.name = f"script.{function.name}"
        return observer.tracer.before(spec, args, kwargs, None) if observer.tracing else None

    def after(calls: Any, result: Any, error: BaseException | None) -> None:
        if error is None:
            observer.tracer.after(calls, result)

    observer.guard.wrap(torch.jit.ScriptFunction, "__call__", before, after)


def _optimizers(observer: Observer) -> None:
    guard, optimizers = observer.guard, observer.optimizers

    def group_added(args: tuple[Any, ...], _: object, error: BaseException | None) -> None:
        if error is None:
            optimizers.refresh(args[0], optimizers.stepper(args[0]))
            observer.optimizer_built()

    def scheduler_built(*args: Any, **kwargs: Any) -> None:
        optimizers.scheduler_built(args[0], _argument(args, kwargs, 1, "optimizer"))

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
        unless=lambda: observer.stepping.active or optimizers.settled,
    )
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


def _data_parallel(observer: Observer) -> None:
    observer.guard.wrap(nn.parallel.DistributedDataParallel, "forward", after=observer.replicas.forward_ran)
    observer.guard.wrap(nn.parallel.DistributedDataParallel, "no_sync", observer.replicas.no_sync)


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
                given = _argument(args, kwargs, 0, "parameters")
                if isinstance(given, Iterator):
                    # Hand on an iterator of the same kind: torch warns about an empty generator.
                    is_generator, given = inspect.isgenerator(given), list(given)
                    again = (tensor for tensor in given) if is_generator else iter(given)
                    args, kwargs = ((again, *args[1:]), kwargs) if args else ((), {**kwargs, "parameters": again})
                if isinstance(given, Tensor | list | tuple):
                    observer.guard.run(observer.clippings.note, [given] if isinstance(given, Tensor) else list(given))
                return tracebacks.call_as(sys._getframe(1), original, args, kwargs)
            except BaseException as error:
                tracebacks.drop_our_frames(error)
                raise

        private.never_compile(clip, callees=False)
        return clip

    for name in ("clip_grad_norm_", "clip_grad_value_"):
        clip = watched(getattr(nn.utils, name))
        observer.guard.patches.set(nn.utils, name, clip)
        observer.guard.patches.set(nn.utils.clip_grad, name, clip)


def _modules(observer: Observer) -> None:
    guard, registry, events = observer.guard, observer.registry, observer.events

    def built(module: nn.Module, *_: object, **__: object) -> None:
        registry.add_module(module)

    def added(*args: Any, **kwargs: Any) -> None:
        if (child := _argument(args, kwargs, 2, "module")) is not None:
            registry.place(child)

    def loading(*args: Any, **kwargs: Any) -> None:
        observer.aliases.handed_over(_argument(args, kwargs, 1, "state_dict"), "loaded")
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

    original = nn.Module.__setattr__

    @functools.wraps(original)
    def __setattr__(module: nn.Module, name: str, value: Any) -> None:
        if is_compiling():
            return original(module, name, value)
        try:
            original(module, name, value)
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise
        if name != "training":
            guard.run(events.module_attribute_set, module, name, value)
        elif value and not observer.evidence.backwards:
            guard.run(observer.expect_training)

    private.never_compile(__setattr__, callees=False)
    guard.patches.set(nn.Module, "__setattr__", __setattr__)


def _parameter_creation(observer: Observer) -> None:
    guard = observer.guard

    def wrapped(name: str) -> Callable[[Any, Any, BaseException | None], None]:
        def after(args: tuple[Any, ...], made: Any, _: BaseException | None) -> None:
            if not isinstance(made, Tensor) or not made.is_leaf:
                return
            if (sharded := private.sharded_original(next(sites.frames()))) is not None:
                observer.registry.stand_ins[made] = observer.registry.add(sharded)
                return
            if observer.tracing and len(args) > 1 and isinstance(args[1], Tensor):
                observer.lineage.rewrap(name, args[1], made)
            if name == "Parameter":
                weight = observer.registry.add(made)
                weight.rewrapped |= len(args) > 1 and isinstance(args[1], Tensor) and bool(probes.node_of(args[1]))
                if len(args) > 1:
                    observer.aliases.given(made, args[1])

        return after

    new = guard.around(nn.Parameter.__new__, after=wrapped("Parameter"))
    guard.patches.set(nn.Parameter, "__new__", staticmethod(new))
    call = vars(private.variable_metaclass()).get("__call__", type.__call__)
    guard.patches.set(private.variable_metaclass(), "__call__", guard.around(call, after=wrapped("Variable")))


def _parameter_attributes(observer: Observer) -> None:
    guard, events, pulse = observer.guard, observer.events, observer.pulse
    set_attribute = nn.Parameter.__setattr__

    def gradient_set(tensor: Tensor, value: object) -> None:
        if observer.registry.stand_ins.get(tensor) is None and observer.backward is None:
            pulse.gradient_assigned(observer.registry.add(tensor), value)

    def __setattr__(tensor: Tensor, name: str, value: Any) -> None:
        try:
            set_attribute(tensor, name, value)
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise
        if name == "grad":
            if pulse.looking and not pulse.clearing_all:
                guard.run(gradient_set, tensor, value)
        elif name == "data":
            guard.run(observer.aliases.given, tensor, value)
        elif type(value) is bool and resembles_freeze(name):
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
            if is_compiling():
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
            if sites.kind_of(code.co_filename) == sites.USER or code.co_name == private.STATE_DICT_FUNCTION:
                if not aliases.is_working_line((id(code), caller.f_lasti)):
                    guard.run(observer.alias_taken, tensor, alias)
            return alias

        private.never_compile(take_alias, callees=True)
        return take_alias

    def saving(*args: Any, **kwargs: Any) -> None:
        aliases.handed_over(_argument(args, kwargs, 0, "obj"), "saved")

    data: Any = nn.Parameter.data
    guard.patches.set(nn.Parameter, "data", property(watched(data.__get__), data.__set__))
    guard.patches.set(nn.Parameter, "detach", functools.wraps(Tensor.detach)(watched(nn.Parameter.detach)))
    guard.wrap(torch, "save", saving)
    guard.patches.set(torch.serialization, "save", torch.save)  # pickle finds a function by its home module


def _grad_mode(observer: Observer) -> None:
    def switching(*args: Any, **kwargs: Any) -> None:
        """`no_grad` comes through here too."""
        if torch.is_grad_enabled() and not _argument(args, kwargs, 1, "mode"):
            observer.events.gradients_disabled()
            observer.place_mode()

    def entering_inference(context: torch.inference_mode) -> None:
        switching(context, not context.mode)

    observer.guard.wrap(
        torch.set_grad_enabled,
        "__init__",
        switching,
        unless=lambda: observer.cruise.phase == IN_STEP or observer.stepping.active,
    )
    observer.guard.wrap(torch.inference_mode, "__enter__", entering_inference)


def _compiler(observer: Observer) -> None:
    def compiling(*_: object, **__: object) -> None:
        observer.recorder.fail(RuntimeError(private.loss_of(private.COMPILE)))
        observer.stop()

    if private.COMPILE in private.LOST:  # our frames would be compiled with the user's
        observer.guard.wrap(torch, "compile", compiling)


def _tensor_swaps(observer: Observer) -> None:
    """Torch refuses to swap a tensor that has a weak reference, so ours are let go for that moment."""
    registry = observer.registry
    maps: list[Any] = [registry.weights, registry.placements, observer.lineage.values, observer.aliases.shares]
    original: Any = torch.utils.swap_tensors

    @functools.wraps(original)
    def swap_tensors(t1: Tensor, t2: Tensor) -> None:
        observer.guard.run(lambda: None)  # a cruise ends, and lets go of them too
        entries = [(known, tensor, known.pop(tensor)) for known in maps for tensor in (t1, t2)]
        try:
            original(t1, t2)
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise
        finally:
            for known, tensor, value in entries:
                if value is not None and known in maps[:2]:
                    known[tensor] = value

    observer.guard.patches.set(torch.utils, "swap_tensors", swap_tensors)
