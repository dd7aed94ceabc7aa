"""The event log: rare acts that are noted with their lines, whether or not a trace is on."""

import difflib
import functools
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from mxnet import autograd, gluon, nd, symbol

from gradwhy.evidence import Attempt
from gradwhy.observe.gluon import measure, variables
from gradwhy.observe.gluon.models import parameters_below
from gradwhy.observe.gluon.variables import Variable
from gradwhy.observe.registry import Registry, Weight
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.trace.dataflow import Gap

STATE = ("_data", "_grad", "_grad_req", "lr_mult")  # of a Parameter


@functools.cache
def resembles_freeze(attribute: str) -> bool:
    spellings = ("grad_req", "requires_grad", "trainable")
    return any(difflib.SequenceMatcher(None, attribute, spelling).ratio() > 0.8 for spelling in spellings)


def _was_drawn(array: nd.NDArray, state: Any) -> bool:
    """numpy cannot be hooked. A copy of its generator, as it was, shows whether it gave these values, on any scale."""
    values, generator = measure.values_of(array), np.random.RandomState(0)
    if values is None or values.size < 4:
        return False
    first = values.reshape(-1)[:64]
    for draw in (generator.standard_normal, generator.random_sample):
        generator.set_state(state)
        with np.errstate(all="ignore"):
            if abs(np.corrcoef(first, draw(first.size))[0, 1]) > 0.99999:
                return True
    return False


class Events:
    def __init__(self, registry: Registry) -> None:
        self._generator = np.random.get_state()  # at the last assignment to a block's attribute
        self._registry = registry
        self._pause: tuple[object, CallStack] | None = None  # a scope, and its line

    def parameter_changed(self, parameter: gluon.Parameter, where: CallStack | None = None) -> Weight | None:
        if not variables.is_weight(parameter):
            return None
        variable = variables.of_parameter(parameter)
        weight = self._registry.add(variable, where)
        weight.replaces = variable.replaces
        self._registry.note_trainability(variable, weight, by_user=where is None)
        return weight

    def weight_of(self, variable: Variable | None) -> Weight | None:
        return None if variable is None else self._registry.weights.get(variable)

    def initialised(self, parameter: gluon.Parameter, *_: object) -> None:
        weight = self.parameter_changed(parameter)
        variables.of_parameter(parameter).loaded_by = None
        if weight is not None and weight.record.reached:
            weight.redrawn = True
            weight.note_write(sites.here().site(), "uniform", keeps_value=False)

    def cast(self, parameter: gluon.Parameter, *_: object, **__: object) -> None:
        if (weight := self.parameter_changed(parameter)) is not None:
            weight.record.converted_at = sites.here().site()

    def attempted(self, owner: object, attribute: str, value: object) -> None:
        """An assignment that looks like a freeze, on something that takes no notice of it."""
        where = sites.here()
        if type(value) not in (bool, str) or where.library is not None:
            return
        if where.within("__init__") and sites.in_method_of(owner):
            return  # a block's own flag may well be one that its own code acts on
        target: Literal["parameter", "module", "dict"] = "parameter"
        parameters: Iterable[Any] = [owner]
        if isinstance(owner, gluon.Block):
            target, parameters = "module", parameters_below(owner)
        elif not isinstance(owner, gluon.Parameter):
            target, parameters = "dict", vars(owner)["_params"].values()
        attempt = Attempt(attribute, value not in (False, "null"), target, where.site())
        for parameter in parameters:
            if (weight := self.parameter_changed(parameter)) is not None:
                weight.note_attempt(attempt)

    def block_attribute_set(self, block: gluon.Block, name: str, value: object) -> None:
        registry, generator, self._generator = self._registry, self._generator, np.random.get_state()
        if isinstance(value, gluon.Parameter):
            if (weight := self.parameter_changed(value)) is not None and weight.in_forward and not weight.listed:
                weight.name(f"{type(block).__name__}.{name}")  # it may be gone before it can be named
        elif isinstance(value, nd.NDArray | symbol.Symbol):
            if not measure.in_forward():
                registry.place(value.handle)
                if isinstance(value, nd.NDArray) and value.ndim >= 2 and _was_drawn(value, generator):
                    registry.drawn[value.handle] = sites.here()
        elif resembles_freeze(name):
            self.attempted(block, name, value)

    def scope_entered(self, scope: Any) -> None:
        if scope._enter_is_record is False and autograd.is_recording():
            self._pause = scope, sites.here()

    def scope_left(self, scope: object, *_: object) -> None:
        if self._pause is not None and self._pause[0] is scope:
            self._pause = None

    def disabled_gap(self) -> Gap:
        if self._pause is not None:
            return Gap("disabled", "pause", self._pause[1].site())
        site, in_block = None, False
        for frame in sites.frames():  # the line that called the outermost block is the one to move
            if frame.f_code is measure.BLOCK_CALL:
                in_block = True
            elif in_block and sites.kind_of(frame.f_code.co_filename) == sites.USER:
                site, in_block = sites.resolve((frame.f_code, frame.f_lasti)), False
        return Gap("disabled", "record", site)
