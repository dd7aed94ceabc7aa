"""The modules whose calls are on the stack, and the weights below one."""

from typing import NamedTuple

from torch import nn

from gradwhy.observe.registry import Registry, Weight
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack, Position
from gradwhy.observe.torch import private
from gradwhy.observe.torch.models import modules_below, parameters_below


class Running(NamedTuple):
    modules: list[nn.Module]  # innermost first
    caller: CallStack  # the user's line that called the outermost


def running() -> Running:
    modules: list[nn.Module] = []
    caller: list[Position] = []
    for frame in sites.frames():
        if (module := private.called_module(frame)) is not None:
            modules.append(module)
            caller = []
        elif not caller and sites.kind_of(frame.f_code.co_filename) == sites.USER:
            caller = [(frame.f_code, frame.f_lasti)]
    return Running(modules, CallStack(caller))


def layers_of(model: nn.Module) -> set[int]:
    """Their ids, and its own."""
    return set(map(id, modules_below(model)))


def weights_of(model: nn.Module, registry: Registry) -> list[Weight]:
    return [weight for tensor in parameters_below(model) if (weight := registry.weights.get(tensor)) is not None]


def was_updated(weight: Weight, after: int = 0) -> bool:
    """By an optimizer or by hand, from a gradient that came after this time."""
    return weight.reached_time > after and (weight.stepped_time > after if weight.held else weight.record.moved > 0)
