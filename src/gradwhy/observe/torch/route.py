"""The ops between two backward passes, as one number: which ran, from which lines, and what each was given."""

from types import FrameType

import torch
from torch import Tensor, nn

from gradwhy.observe.torch import nodes, private
from gradwhy.observe.torch.ops import Spec, is_scalers


class Route:
    def __init__(self) -> None:
        self.mark = self.length = 0
        self._first_node = private.next_sequence_number()

    def add(self, spec: Spec, tensors: list[Tensor], caller: FrameType | None) -> None:
        """What the fast path hides or adds is left out: a scaler's own ops, and the reading of `.grad`."""
        if caller is None or is_scalers(caller) or (spec.name == "grad" and not spec.assigns):
            return
        operands = map(self._describe, tensors)
        self.mark = hash((self.mark, spec, id(caller.f_code), caller.f_lineno, torch.is_grad_enabled(), *operands))
        self.length += 1

    def _describe(self, tensor: Tensor) -> tuple[int, ...]:
        """Which weight it is, or which op's result. Its sizes may vary from batch to batch; its axes do not."""
        if type(tensor) is nn.Parameter:
            return id(tensor), tensor.requires_grad
        node = nodes.node_of(tensor)
        made_by = -1 if node is None else max(private.sequence_number(node) + 1 - self._first_node, 0)
        return made_by, tensor.requires_grad, tensor.dim()
