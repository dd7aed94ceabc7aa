"""Backward, and what else makes gradients or decides whether a graph is recorded."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from gradwhy.observe import names, sites, tracebacks
from gradwhy.observe.common.registry import Weight
from gradwhy.observe.patches import argument
from gradwhy.observe.torch import ops, private
from gradwhy.observe.torch.cruise import IN_BACKWARD, IN_CLIP, IN_STEP
from gradwhy.observe.torch.observer import Backward, Observer
from gradwhy.observe.torch.tracer import tensors_in


def install(observer: Observer) -> None:
    _backward(observer)
    _functional_gradients(observer)
    _scripted_functions(observer)
    _data_parallel(observer)
    _grad_mode(observer)
    _compiler(observer)


def _backward(observer: Observer) -> None:
    def start(roots_name: str, inputs_index: int, returns: bool) -> Callable[..., Backward | None]:
        def before(*args: Any, **kwargs: Any) -> Backward | None:
            inputs = argument(args, kwargs, inputs_index, "inputs")
            if isinstance(inputs, dict):
                inputs = list(inputs.values())
            elif isinstance(inputs, Iterator):  # reading it would use it up; the graph's leaves stand in for it
                inputs = None
            roots = tensors_in([argument(args, kwargs, 0, roots_name)])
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


def _data_parallel(observer: Observer) -> None:
    observer.guard.wrap(nn.parallel.DistributedDataParallel, "forward", after=observer.replicas.forward_ran)
    observer.guard.wrap(nn.parallel.DistributedDataParallel, "no_sync", observer.replicas.no_sync)


def _grad_mode(observer: Observer) -> None:
    guard = observer.guard

    def disabling() -> None:
        observer.events.gradients_disabled()
        observer.place_mode()

    def switching(*args: Any, **kwargs: Any) -> None:
        """`no_grad` comes through here too."""
        if not argument(args, kwargs, 1, "mode"):
            disabling()

    def entering_inference(context: torch.inference_mode) -> None:
        if context.mode:
            disabling()

    def beside_the_point() -> object:
        return observer.cruise.phase in (IN_CLIP, IN_STEP) or not torch.is_grad_enabled() or observer.stepping.active

    guard.passing |= {switching, entering_inference}
    guard.wrap(torch.set_grad_enabled, "__init__", switching, unless=beside_the_point)
    guard.wrap(torch.inference_mode, "__enter__", entering_inference, unless=beside_the_point)


def _compiler(observer: Observer) -> None:
    def compiling(*_: object, **__: object) -> None:
        observer.recorder.fail(RuntimeError(private.loss_of(private.COMPILE)))
        observer.stop()

    if private.COMPILE in private.LOST:  # our frames would be compiled with the user's
        observer.guard.wrap(torch, "compile", compiling)
