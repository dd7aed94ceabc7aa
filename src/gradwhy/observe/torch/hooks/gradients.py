"""Backward, and what else makes gradients or decides whether a graph is recorded."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradwhy.observe.collector import Backward
from gradwhy.observe.hooks import tracebacks
from gradwhy.observe.hooks.patches import argument
from gradwhy.observe.torch import ops, private
from gradwhy.observe.torch.calls import operands_of, tensors_in
from gradwhy.observe.torch.observer import Observer
from gradwhy.observe.torch.turns import IN_BACKWARD, IN_STEP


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

    guard, fast_path, turns = observer.guard, observer.fast_path, observer.fast_path.turns
    original: Any = Tensor.backward
    autograd, plain_function = torch.autograd, torch.autograd.backward

    def nested() -> bool:
        if turns.phase == IN_BACKWARD:
            return True
        return observer.backward is not None and observer.backward.thread == threading.get_ident()

    guard.wrap(autograd, "backward", start("tensors", 5, returns=False), observer.after_backward, nested)
    watched_function = autograd.backward
    watched = guard.around(original, start("self", 4, returns=False), observer.after_backward)

    def fast_path_ended(loss: Tensor, error: BaseException | None) -> None:
        backward, fast_path.handed_over = fast_path.handed_over, None
        if backward is not None:
            backward.roots = [loss]
            observer.after_backward(backward, None, error)

    @functools.wraps(original)
    def backward(loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(loss, *args, **kwargs)
        try:
            if args or (kwargs and kwargs.keys() != {"retain_graph"}):
                return watched(loss, *args, **kwargs)
            if not turns.begins_backward(loss, caller := sys._getframe(1)):
                turns.caller = caller.f_code, caller.f_lasti
                return watched(loss, **kwargs)
            is_ours = autograd.backward is watched_function
            try:
                if is_ours:  # the method calls it, and it would only pass the call on
                    autograd.backward = plain_function
                original(loss, **kwargs) if kwargs else original(loss)  # Python makes a plain call faster
            except BaseException as error:
                guard.run(fast_path_ended, loss, error)
                raise
            finally:
                if is_ours:
                    autograd.backward = watched_function
            is_counted = False
            try:
                is_counted = turns.ends_backward()
            finally:
                if not is_counted:
                    guard.run(fast_path_ended, loss, None)
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise

    private.never_compile(backward, callees=False)
    guard.patches.set(Tensor, "backward", backward)
    grad = observer.guard.around(torch.autograd.grad, start("outputs", 1, returns=True), observer.after_backward)

    def listing_inputs(grad: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 and inspect.isgenerator(args[1]):  # `model.parameters()`, which torch would list too
            args = (args[0], tuple(args[1]), *args[2:])
        return grad(*args, **kwargs)

    guard.patches.set(torch.autograd, "grad", guard.instead(grad, listing_inputs))
    private.script_like(torch.autograd.grad, grad)


def _scripted_functions(observer: Observer) -> None:
    """A TorchScript function counts as one op. A module's weights are not among its method's arguments."""

    def before(function: Any, *args: Any, **kwargs: Any) -> object:
        if not observer.tracing:
            return None
        spec = ops.Spec(None)
        spec.name = f"script.{function.name}"
        return observer.tracer.before(spec, args, kwargs, operands_of(spec, args, kwargs), None)

    def after(calls: Any, result: Any, error: BaseException | None) -> None:
        if error is None:
            observer.tracer.after(calls, result)

    def method_called(*_: object, **__: object) -> None:
        observer.recorder.blind("a TorchScript module")

    observer.guard.passing.add(method_called)
    observer.guard.wrap(torch.jit.ScriptFunction, "__call__", before, after)
    observer.guard.wrap(torch.ScriptMethod, "__call__", method_called, unless=lambda: not observer.tracing)


def _grad_mode(observer: Observer) -> None:
    guard = observer.guard

    def disabling() -> None:
        observer.events.gradients_disabled()
        observer.place_mode()

    def switching(mode: object) -> None:
        if mode:
            observer.place_mode()  # a thread that sets the mode is about to run a model, as `nn.DataParallel`'s are
        else:
            disabling()

    def entering_inference(context: torch.inference_mode) -> None:
        if context.mode:
            disabling()

    turns, trace, events = observer.fast_path.turns, observer.mode, observer.events
    original = torch.set_grad_enabled.__init__

    def beside_the_point() -> object:
        if not torch.is_grad_enabled() or turns.opened or observer.active_steps:
            return True
        return events.is_nothing_new(sys._getframe(2)) and not (trace.placed or trace.allowance > 0)

    @functools.wraps(original)
    def switch(self: torch.set_grad_enabled, mode: bool) -> None:
        """`no_grad` comes through here too, and an optimizer twice in each step, which `guard.wrap` would slow."""
        if not (is_dynamo_compiling() or turns.phase == IN_STEP or turns.in_scaler or beside_the_point()):
            guard.run(switching, mode)
        try:
            original(self, mode)
        except BaseException as error:
            tracebacks.drop_our_frames(error)
            raise

    guard.passing |= {switching, entering_inference}
    private.never_compile(switch, callees=True)
    guard.patches.set(torch.set_grad_enabled, "__init__", switch)
    guard.wrap(torch.inference_mode, "__enter__", entering_inference, unless=beside_the_point)


def _workers(observer: Observer) -> None:
    def thread_ended(*_: object) -> None:
        """A mode that is left to torch would be freed after `join` has returned, perhaps while Python exits."""
        observer.mode.place(False)

    observer.guard.passing.add(thread_ended)
    observer.guard.wrap(threading.Thread, "run", after=thread_ended)
    observer.guard.wrap(private.LOADER_WORKER, "__init__", lambda *_, **__: observer.end_trace())


HOOKS = [_backward, _scripted_functions, _grad_mode, _workers]
