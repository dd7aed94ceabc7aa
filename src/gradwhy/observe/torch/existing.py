"""Modules and optimizers that were built before watching began. Their lines are looked up, as none was seen to run."""

import sys
from typing import Literal

import torch
from torch import Tensor, nn

from gradwhy.evidence import Attempt, Site
from gradwhy.observe import lookup, names
from gradwhy.observe.sites import Where
from gradwhy.observe.torch import mode, private
from gradwhy.observe.torch.events import parameters_below, resembles_freeze
from gradwhy.observe.torch.hooks.steps import FOREIGN_OPTIMIZERS
from gradwhy.observe.torch.observer import Observer
from gradwhy.observe.torch.survey import contents


def adopt(observer: Observer) -> None:
    registry = observer.registry
    foreign = [getattr(sys.modules.get(module), name, None) for module, name in FOREIGN_OPTIMIZERS.items()]
    found = names.instances_of(nn.Module, torch.optim.Optimizer, *filter(None, foreign))
    mode.hide_from_existing(observer.mode)
    modules = [item for item in found if isinstance(item, nn.Module) and registry.modules.get(item) is None]
    optimizers = [item for item in found if not isinstance(item, nn.Module) and "state" in vars(item)]
    inner = {id(child) for module in modules for child in private.own_children(module).values()}
    variables = names.find({id(item) for item in found if id(item) not in inner})

    def line_of(item: object) -> Site | None:
        return lookup.variable_site(variables.get(id(item)))

    for module in sorted(modules, key=lambda module: id(module) not in variables):
        if id(module) not in inner:
            _adopt_module(observer, module, line_of(module))
    for optimizer in optimizers:
        observer.optimizers.adopt(optimizer, Where([], found=line_of(optimizer)))
    registry.changed = True


def _adopt_module(observer: Observer, module: nn.Module, site: Site | None) -> None:
    registry = observer.registry
    if registry.modules.get(module) is not None:
        return
    registry.modules[module] = Where([], found=site)

    def line_of(attribute: str) -> Site | None:
        return lookup.attribute_site(type(module), attribute) or site

    for name, tensor in private.own_parameters(module).items():
        if isinstance(tensor, Tensor) and tensor.is_leaf:
            weight = registry.add(tensor, Where([], found=line_of(name)))
            if not tensor.requires_grad:
                weight.frozen_where = Where([], found=lookup.filling_site("requires_grad") or site)
            weight.record.attempt = _attempt(tensor, "parameter") or weight.record.attempt
    for name, child in private.own_children(module).items():
        if child is not None:
            _adopt_module(observer, child, line_of(name))
    for name, item in contents(module):
        if isinstance(item, nn.Module):
            _adopt_module(observer, item, line_of(name))
        elif isinstance(item, Tensor) and item.requires_grad and (item.is_leaf or "ToCopy" in str(item.grad_fn)):
            registry.placements[item] = Where([], found=line_of(name)), 0
    if (attempt := _attempt(module, "module")) is not None:
        for tensor in parameters_below(module):
            registry.add(tensor).record.attempt = attempt


def _attempt(owner: object, target: Literal["module", "parameter"]) -> Attempt | None:
    """A misspelt freeze leaves its attribute behind."""
    for name, value in vars(owner).items():
        if type(value) is bool and resembles_freeze(name) and (site := lookup.filling_site(name)):
            if not site.text.startswith(f"self.{name}"):
                return Attempt(name, value, target, site)
    return None
