"""Handles that give Gluon's weights the few attributes that the shared observer asks of a tensor.

An NDArray takes no weak reference, but its `handle` does and lives exactly as long. So the handle is the key.
"""

import functools
import re
import weakref
from collections.abc import Hashable
from typing import Any

from mxnet import gluon, nd

from gradwhy.observe.gluon import arrays
from gradwhy.observe.gluon.arrays import Array
from gradwhy.observe.weak import WeakIdMap

_STATISTIC = re.compile(r"(running|moving)_(mean|var)$")


class Gradient:
    def __init__(self, array: Array) -> None:
        self.array = array
        self.version = 0

    @functools.cached_property
    def first_row(self) -> list["Gradient"]:
        """A view of it, if it is dense."""
        return [Gradient(self.array[:1])] if self.array.stype == "default" and self.array.ndim else []


class Variable:
    """An array or a Symbol that serves as a weight. On several contexts, the first stands for all."""

    is_leaf = True

    def __init__(self, named: object) -> None:
        self.named = id(named)  # what the user's own variable holds
        self.array: Array | None = None
        self.gradient: Gradient | None = None
        self.requires_grad = False
        self.replaces = True  # `grad_req` is "write"
        self.request_seen = False  # of a bare array
        self.stale = True  # its gradient's buffer holds what a step has used already
        self.predicting: bool | None = None  # every recorded op that read it ran outside training mode
        self.loaded_by: Hashable = None  # the call that filled it from a file
        self.parameter: weakref.ref[Any] | None = None

    @property
    def grad(self) -> Gradient | None:
        return None if self.stale and self.replaces else self.gradient


_by_owner: WeakIdMap[Variable] = WeakIdMap()  # by Parameter, or by the handle of a bare array
_by_array: WeakIdMap[weakref.ref[Variable]] = WeakIdMap()
_by_gradient: WeakIdMap[weakref.ref[Variable]] = WeakIdMap()


def is_weight(parameter: gluon.Parameter) -> bool:
    """Gluon keeps constants and running statistics as Parameters too."""
    state = vars(parameter)
    if not state.get("_differentiable") or isinstance(parameter, gluon.Constant):
        return False
    return not (state.get("_grad_req") == "null" and _STATISTIC.search(state.get("name", "")))


def of_parameter(parameter: gluon.Parameter) -> Variable:
    """Brought up to date: initialising, casting and freezing all replace its arrays."""
    variable = _by_owner.get(parameter)
    if variable is None:
        variable = _by_owner[parameter] = Variable(parameter)
        variable.parameter = weakref.ref(parameter)
    state = vars(parameter)
    values, gradients = state.get("_data") or [], state.get("_grad") or []
    variable.array = values[0] if values else None
    variable.requires_grad = state.get("_grad_req") != "null" and state.get("lr_mult") != 0
    variable.replaces = state.get("_grad_req") != "add"
    if not gradients or variable.gradient is None or variable.gradient.array is not gradients[0]:
        variable.gradient = Gradient(gradients[0]) if gradients else None
    for index, members in ((_by_array, values), (_by_gradient, gradients)):
        for array in members:
            index[array.handle] = weakref.ref(variable)
    return variable


def of_bare(value: Any) -> Variable:
    """For an NDArray or a Symbol."""
    variable = _by_owner.get(value.handle)
    if variable is None:
        variable = _by_owner[value.handle] = Variable(value)
        stand_in(value, variable)
    if isinstance(value, nd.NDArray):
        variable.array = arrays.twin(value)
        gradient = variable.array.grad
        variable.gradient = None if gradient is None else Gradient(gradient)
        variable.requires_grad = gradient is not None
    return variable


def stand_in(array: Array, variable: Variable) -> None:
    _by_array[array.handle] = weakref.ref(variable)


def gradient_handed_out(gradient: Array, variable: Variable) -> None:
    _by_gradient[gradient.handle] = weakref.ref(variable)


def find(array: Array) -> Variable | None:
    reference = _by_array.get(array.handle)
    return None if reference is None else reference()


def find_by_gradient(array: Array) -> Variable | None:
    reference = _by_gradient.get(array.handle)
    return None if reference is None else reference()
