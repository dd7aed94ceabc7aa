"""Blocks, weights and Trainers that were built before watching began. Their lines are looked up in the source."""

from typing import Any

from mxnet import gluon, nd, symbol

from gradwhy.evidence import Site
from gradwhy.observe import lookup, names
from gradwhy.observe.gluon import variables
from gradwhy.observe.gluon.events import looks_drawn
from gradwhy.observe.gluon.observer import Observer
from gradwhy.observe.gluon.survey import children, contents, own_parameters
from gradwhy.observe.sites import Where


def adopt(observer: Observer) -> None:
    found = names.instances_of(gluon.Block, gluon.Trainer, gluon.Parameter)
    blocks = [item for item in found if isinstance(item, gluon.Block)]
    inner = {id(child) for block in blocks for child in children(block).values()}
    variable_names = names.find({id(item) for item in found if id(item) not in inner})

    def line_of(name: str | None) -> Where:
        return Where([], found=lookup.variable_site(name))

    for block in sorted(blocks, key=lambda block: id(block) not in variable_names):
        if id(block) not in inner:
            _adopt_block(observer, block, line_of(variable_names.get(id(block))).found)
    for item in found:
        if isinstance(item, gluon.Parameter):
            _adopt_parameter(observer, item, line_of(variable_names.get(id(item))))
    for item in found:
        if isinstance(item, gluon.Trainer) and "_updaters" in vars(item):
            observer.view_of(item, line_of(variable_names.get(id(item))))
    for name, value in names.variables():
        if issubclass(type(value), nd.NDArray):
            _adopt_bare(observer, value, line_of(name))
    observer.registry.changed = True


def _adopt_block(observer: Observer, block: gluon.Block, site: Site | None) -> None:
    registry = observer.registry
    if registry.modules.get(block) is not None:
        return
    registry.modules[block] = Where([], found=site)

    def line_of(attribute: str) -> Site | None:
        return lookup.attribute_site(type(block), attribute) or site

    for name, parameter in own_parameters(block).items():
        _adopt_parameter(observer, parameter, Where([], found=line_of(name)))
    for name, item in [*children(block).items(), *contents(block)]:
        if isinstance(item, gluon.Block):
            _adopt_block(observer, item, line_of(name))
        elif isinstance(item, nd.NDArray | symbol.Symbol):
            where = Where([], found=line_of(name))
            registry.placements[item.handle] = where, 0
            if looks_drawn(where.found):
                registry.drawn[item.handle] = where
            if isinstance(item, nd.NDArray):
                _adopt_bare(observer, item, where)


def _adopt_parameter(observer: Observer, parameter: gluon.Parameter, where: Where) -> None:
    is_new = observer.events.weight_of(variables.of_parameter(parameter)) is None
    weight = observer.events.parameter_changed(parameter, where)
    if weight is not None and weight.frozen_where is not None and is_new:
        weight.frozen_where = Where([], found=lookup.filling_site("grad_req") or where.found)


def _adopt_bare(observer: Observer, array: Any, where: Where) -> None:
    known = variables.find(array)
    if (known is None or known.parameter is None) and array.grad is not None:
        variable = variables.of_bare(array)
        weight = observer.registry.add(variable, where)
        weight.replaces, weight.may_add = variable.replaces, not variable.request_seen  # an array cannot be asked
