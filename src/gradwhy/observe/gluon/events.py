"""The event log: rare acts that are noted with their lines, whether or not a trace is on."""

import difflib
import functools
import re
from collections.abc import Iterable
from typing import Any

from mxnet import autograd, gluon, nd, symbol

from gradwhy.evidence import Attempt, Evidence, Site
from gradwhy.observe import sites
from gradwhy.observe.common.dataflow import Gap
from gradwhy.observe.common.registry import Registry, Weight
from gradwhy.observe.gluon import probes, variables
from gradwhy.observe.gluon.survey import parameters_below
from gradwhy.observe.gluon.variables import Variable
from gradwhy.observe.sites import Where

STATE = ("_data", "_grad", "_grad_req", "lr_mult")  # of a Parameter


@functools.cache
def resembles_freeze(attribute: str) -> bool:
    spellings = ("grad_req", "requires_grad", "trainable")
    return any(difflib.SequenceMatcher(None, attribute, spelling).ratio() > 0.8 for spelling in spellings)


def looks_drawn(site: Site | None) -> bool:
    """What numpy draws cannot be seen to be random, except by the line that makes it."""
    return site is not None and re.search(r"\b(rand|randn|normal|uniform|standard_normal)\(", site.source) is not None


class Events:
    def __init__(self, evidence: Evidence, registry: Registry) -> None:
        self._evidence = evidence
        self._registry = registry
        self._pause: tuple[object, Where] | None = None  # a scope, and its line
        self.predicting = False  # the last recording was not in training mode

    def parameter_changed(self, parameter: gluon.Parameter, where: Where | None = None) -> Weight | None:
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
        if weight is not None and weight.record.reached:
            record, weight.redrawn = weight.record, True
            record.written_at, record.write_op, record.write_keeps_value = sites.here().site(), "uniform", False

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
        parameters: Iterable[Any] = [owner]
        if not isinstance(owner, gluon.Parameter):
            parameters = parameters_below(owner) if isinstance(owner, gluon.Block) else vars(owner)["_params"].values()
        target = "parameter" if isinstance(owner, gluon.Parameter) else "module"
        attempt = Attempt(attribute, value not in (False, "null"), target, where.site())  # type: ignore[arg-type]
        for parameter in parameters:
            if (weight := self.parameter_changed(parameter)) is not None:
                weight.record.attempt = attempt

    def block_attribute_set(self, block: gluon.Block, name: str, value: object) -> None:
        registry = self._registry
        if isinstance(value, gluon.Parameter):
            if (weight := self.parameter_changed(value)) is not None and weight.in_forward and not weight.listed:
                weight.record.path = f"{type(block).__name__}.{name}"  # it may be gone before it can be named
        elif isinstance(value, nd.NDArray | symbol.Symbol):
            if not probes.in_forward():
                registry.place(value.handle)
                if looks_drawn(sites.here().site()):
                    registry.drawn[value.handle] = sites.here()
        elif resembles_freeze(name):
            self.attempted(block, name, value)

    def scope_entered(self, scope: Any) -> None:
        if scope._enter_is_record:
            self.predicting = scope._enter_train_mode is False
        elif scope._enter_is_record is False and autograd.is_recording():
            self._pause = scope, sites.here()

    def scope_left(self, scope: object, *_: object) -> None:
        if self._pause is not None and self._pause[0] is scope:
            self._pause = None

    def disabled_gap(self) -> Gap:
        if self._pause is not None:
            return Gap("disabled", "pause", self._pause[1].site())
        site, in_block = None, False
        for frame in sites.frames():  # the line that called the outermost block is the one to move
            if frame.f_code is probes.BLOCK_CALL:
                in_block = True
            elif in_block and sites.kind_of(frame.f_code.co_filename) == sites.USER:
                site, in_block = sites.resolve((frame.f_code, frame.f_lasti)), False
        return Gap("disabled", "record", site)
