"""The weights whose values a library keeps somewhere else: in a flat buffer, a shard or a master copy."""

import torch
from torch import Tensor

from gradwhy.observe.registry import Home, Weight
from gradwhy.observe.weak import WeakIdMap

known: WeakIdMap[Home] = WeakIdMap()
in_use = False  # most programs have none, and should not pay for looking


def nothing() -> Tensor:
    """For values or a gradient that exist, and that this process cannot read."""
    return torch.empty(0)


def settle(tensor: Tensor, weight: Weight, home: Home | None) -> None:
    global in_use
    in_use = True
    if weight.home is not None or weight.record.dtype != "float32" or (home is not None and home.sharded):
        weight.mark = None  # it was taken of other bits
    weight.home = home
    if home is None:
        known.pop(tensor)
    else:
        known[tensor] = home


def values_of(tensor: Tensor) -> Tensor:
    home = known.get(tensor)
    values = None if home is None else home.values()
    return tensor if values is None else values
