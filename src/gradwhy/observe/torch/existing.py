"""Modules and optimizers that were built before watching began. Their lines are looked up, as none was seen to run."""

import sys
from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from gradwhy.evidence import Attempt
from gradwhy.observe.models import LineOf
from gradwhy.observe.registry import Registry
from gradwhy.observe.source import bytecode, lookup, names
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import mode, private
from gradwhy.observe.torch.collectors.events import resembles_freeze
from gradwhy.observe.torch.collectors.schedules import SchedulesCollector
from gradwhy.observe.torch.hooks.steps import FOREIGN_OPTIMIZERS
from gradwhy.observe.torch.models import contents, parameters_below
from gradwhy.observe.torch.nodes import is_leaf, node_of
from gradwhy.observe.torch.observer import Observer


def adopt(observer: Observer) -> None:
    registry = observer.registry
    foreign = [getattr(sys.modules.get(module), name, None) for module, name in FOREIGN_OPTIMIZERS.items()]
    found = names.instances_of(nn.Module, torch.optim.Optimizer, LRScheduler, *filter(None, foreign))
    mode.hide_from_existing(observer.mode)
    modules = list(observer.model_scan.adopt(nn.Module, found))
    for module, line_of in modules:
        _adopt_tensors(registry, module, line_of)
    for module, _ in reversed(modules):  # of two attempts, the one on the outer module is reported
        if attempt := _attempt(module, "module"):
            for tensor in parameters_below(module):
                registry.add(tensor).note_attempt(attempt)
    others = {id(item): item for item in found if not isinstance(item, nn.Module)}
    variables = names.find(set(others))
    for key, item in others.items():
        if not isinstance(item, LRScheduler) and "state" in vars(item):
            observer.optimizers.adopt(item, lookup.variable(variables.get(key)))
    schedules = next(collector for collector in observer.collectors if isinstance(collector, SchedulesCollector))
    for key, item in others.items():
        if isinstance(item, LRScheduler):
            schedules.adopt(item, lookup.variable(variables.get(key)))
    registry.changed = True


def _adopt_tensors(registry: Registry, module: nn.Module, line_of: LineOf) -> None:
    for name, tensor in private.own_parameters(module).items():
        if isinstance(tensor, Tensor) and is_leaf(tensor):
            weight = registry.add(tensor, line_of(name))
            if not tensor.requires_grad:
                site = lookup.filling_site("requires_grad")
                weight.frozen_where = CallStack([], found=site) if site else registry.modules.get(module)
            if attempt := _attempt(tensor, "parameter"):
                weight.note_attempt(attempt)
    for name, item in contents(module):
        if isinstance(item, Tensor) and item.requires_grad and (is_leaf(item) or "ToCopy" in str(node_of(item))):
            registry.placements[item] = line_of(name), 0


def _attempt(owner: object, target: Literal["module", "parameter"]) -> Attempt | None:
    """A misspelt freeze leaves its attribute behind. So do a class's own flag and a library's `_orig_requires_grad`."""
    for name, value in vars(owner).items():
        if resembles_freeze(value, name) and name[0] != "_" and len(name) <= len("requires_grad_"):
            if not bytecode.sets_on_itself(type(owner), name):
                return Attempt(name, value, target, lookup.filling_site(name))
    return None
