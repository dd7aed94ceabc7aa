"""Blocks, weights and Trainers that were built before watching began. Their lines are looked up in the source."""

from typing import Any

from mxnet import gluon, nd, symbol

from gradwhy.observe.gluon import measure, variables
from gradwhy.observe.gluon.models import contents, own_parameters, parameters_below
from gradwhy.observe.gluon.observer import Observer
from gradwhy.observe.source import lookup, names
from gradwhy.observe.source.sites import CallStack


def adopt(observer: Observer) -> None:
    found = names.instances_of(gluon.Block, gluon.Trainer, gluon.Parameter)
    for block, line_of in observer.model_scan.adopt(gluon.Block, found):
        _note_loaded(block)
        for name, parameter in own_parameters(block).items():
            _adopt_parameter(observer, parameter, line_of(name))
        for name, item in contents(block):
            if isinstance(item, nd.NDArray | symbol.Symbol):
                observer.registry.placements[item.handle] = line_of(name), 0
            if isinstance(item, nd.NDArray):
                _adopt_bare(observer, item, line_of(name))
    variable_names = names.find(set(map(id, found)))
    for item in found:
        if isinstance(item, gluon.Parameter):
            _adopt_parameter(observer, item, lookup.variable(variable_names.get(id(item))))
    for item in found:
        if isinstance(item, gluon.Trainer) and "_updaters" in vars(item):
            observer.view_of(item, lookup.variable(variable_names.get(id(item))))
    for name, value in names.variables():
        if issubclass(type(value), nd.NDArray):
            _adopt_bare(observer, value, lookup.variable(name))
    observer.registry.changed = True


def _note_loaded(block: gluon.Block) -> None:
    """Loading leaves no mark on a Parameter. Any block may have been loaded, unless a bias in it is still all zero."""
    below = [variables.of_parameter(item) for item in parameters_below(block) if variables.is_weight(item)]
    unknown = [variable for variable in below if variable.loaded_by is None]
    if not any(item.array is None or (item.array.ndim == 1 and measure.largest(item) == 0) for item in unknown):
        for variable in unknown:
            variable.loaded_by = id(block)


def _adopt_parameter(observer: Observer, parameter: gluon.Parameter, where: CallStack) -> None:
    is_new = observer.events.weight_of(variables.of_parameter(parameter)) is None
    weight = observer.events.parameter_changed(parameter, where)
    if weight is not None and weight.frozen_where is not None and is_new:
        weight.frozen_where = CallStack([], found=lookup.filling_site("grad_req") or where.found)


def _adopt_bare(observer: Observer, array: Any, where: CallStack) -> None:
    known = variables.find(array)
    if (known is None or known.parameter is None) and array.grad is not None:
        variable = variables.of_bare(array)
        weight = observer.registry.add(variable, where)
        weight.replaces, weight.may_add = variable.replaces, not variable.request_seen  # an array cannot be asked
