"""`torch.func`: a derivative by a dict of weights, which the loop may replace at each step, counts as a backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradwhy.observe.collector import Backward
from gradwhy.observe.hooks.patches import argument
from gradwhy.observe.registry import Weight
from gradwhy.observe.source import names, sites
from gradwhy.observe.torch import measure, private
from gradwhy.observe.torch.calls import tensors_in
from gradwhy.observe.torch.observer import Observer


class Functional:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._by_position: dict[tuple[object, ...], Weight] = {}

    def _begin(self, given: object, for_training: bool) -> Backward | None:
        observer, registry = self._observer, self._observer.registry
        named = names.items("", given)
        if not named or not all(isinstance(tensor, Tensor) and tensor.is_leaf for _, tensor in named):
            return None  # a lone tensor is an input, and a computed one belongs to an inner loop
        if observer.evidence.optimizers:
            return None  # they stand for a module's parameters, which are seen when they step
        tensors, path = [], sites.here().path
        for (name, _), tensor in zip(named, tensors_in(tensor for _, tensor in named), strict=True):
            if for_training and observer.aliases.owner(tensor):
                return None
            if (known := self._by_position.get((path, name))) is not None and registry.weights.get(tensor) is None:
                registry.succeed(known, tensor)
            weight = self._by_position[path, name] = registry.add(tensor)
            weight.functional, weight.record.probed = True, not for_training
            tensors.append(tensor)
        return observer.before_backward([], tensors, returns=True)

    def before_grad(self, _: object, position: object, __: object, args: tuple[Any, ...], ___: object) -> Any:
        return self._begin(_at(args, position), for_training=True)

    def after_grad(self, backward: Backward, result: Any, error: BaseException | None) -> None:
        self._observer.after_backward(backward, result and result[0], error)

    def jacobian(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`jacrev` and `jacfwd` return the function that does the work."""
        function, guard = original(*args, **kwargs), self._observer.guard
        position, has_aux = argument(args, kwargs, 1, "argnums") or 0, argument(args, kwargs, 2, "has_aux")

        def after(backward: Backward, result: Any, error: BaseException | None) -> None:
            self._finish(backward, result[0] if has_aux and result else result, error)

        return (
            guard.run(guard.around, function, lambda *a, **_: self._begin(_at(a, position), False), after) or function
        )

    def vjp(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """It returns the output, and the function that goes backward."""
        result, guard = original(*args, **kwargs), self._observer.guard

        def after(backward: Backward, gradients: Any, error: BaseException | None) -> None:
            self._finish(backward, gradients and gradients[0], error)

        def watched() -> object:
            return result[0], guard.around(result[1], lambda *_, **__: self._begin(args[1], False), after), *result[2:]

        return (guard.run(names.items, "", _at(args, 1)) and guard.run(watched)) or result

    def before_jvp(self, *args: Any, **kwargs: Any) -> Any:
        primals, tangents = argument(args, kwargs, 1, "primals"), argument(args, kwargs, 2, "tangents")
        if type(primals) is not tuple or type(tangents) is not tuple:
            return None
        if not (primals and all(isinstance(primal, nn.Parameter) for primal in primals)):
            primals, tangents = _at(primals, 0), _at(tangents, 0)
        backward = self._begin(primals, for_training=False)
        return backward and (backward, tensors_in(tangent for _, tangent in names.items("", tangents)))

    def after_jvp(self, token: tuple[Backward, list[Tensor]], result: Any, error: BaseException | None) -> None:
        """The slope along a direction, times that direction, is the estimate of the gradient that such a loop uses."""
        backward, tangents = token
        slopes = tensors_in([result[1]]) if error is None else []
        slope = max((measure.largest(slope) or 0.0 for slope in slopes), default=1.0)
        self._observer.after_backward(backward, [slope * Tensor.detach(tangent) for tangent in tangents], error)

    def _finish(self, backward: Backward, result: Any, error: BaseException | None) -> None:
        """With several outputs there is a Jacobian for each, and the first stands for all."""
        while (inner := names.items("", result)) and not isinstance(inner[0][1], Tensor):
            result = inner[0][1]
        self._observer.after_backward(backward, tensors_in(value for _, value in inner), error)


def _at(args: tuple[Any, ...], position: object) -> Any:
    return args[position] if type(position) is int and position < len(args) else None


def install(observer: Observer) -> None:
    guard, functional = observer.guard, Functional(observer)
    guard.wrap(*private.FUNCTIONAL_GRADIENT, functional.before_grad, functional.after_grad)
    guard.wrap(torch.func, "jvp", functional.before_jvp, functional.after_jvp)
    for name, call in (("jacrev", functional.jacobian), ("jacfwd", functional.jacobian), ("vjp", functional.vjp)):
        guard.patches.set(torch.func, name, guard.instead(getattr(torch.func, name), call))
