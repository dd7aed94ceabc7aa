"""The ops between two backward passes, as one number: which ran, from which lines, on which weights and graphs."""

from types import FrameType
from typing import Any

import torch
from torch import nn

from gradwhy.observe.torch.calls import tensors_in
from gradwhy.observe.torch.ops import SCALER_FILE, Spec


class Route:
    def __init__(self) -> None:
        self.mark = self.length = 0

    def add(self, spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None) -> None:
        """What the fast path hides or adds is left out: a scaler's own ops, and the reading of `.grad`."""
        if caller is None or caller.f_code.co_filename == SCALER_FILE or (spec.name == "grad" and not spec.assigns):
            return
        operands = tensors_in((*args, *kwargs.values()))
        kinds = [(each.requires_grad, type(each) is nn.Parameter and id(each)) for each in operands]
        self.mark = hash((self.mark, spec, id(caller.f_code), caller.f_lineno, torch.is_grad_enabled(), *kinds))
        self.length += 1
