"""A module's tensors: their names, their copies, and writing those back."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gradwhy.errors import InputError

MODEL = nn.Module


def weights(model: nn.Module, *, buffers: bool) -> Iterable[tuple[str, Tensor]]:
    return (model.named_buffers if buffers else model.named_parameters)(remove_duplicate=False)


def total(parts: list[Tensor]) -> Tensor:
    # A stack is one node, where a running sum would look like a loss term for every parameter.
    return torch.stack([part.to(parts[0].device) for part in parts]).sum()


class Copy:
    """One tensor's starting value, under every name that the model has for it."""

    def __init__(self, tensor: Tensor, names: list[str]) -> None:
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"snapshot: {names[0]} has no values yet; run the lazy module once first")
        if tensor.is_meta:
            raise InputError(f"snapshot: {names[0]} is on the meta device, so it has no values to copy")
        self.names = names
        self.exact = tensor.detach().clone()
        self.shape = tuple(tensor.shape)
        self._follow(self.exact)

    def misfit(self, tensor: Tensor) -> str | None:
        return None if tensor.layout == self.exact.layout else f"changed its layout to {tensor.layout}"

    def like(self, tensor: Tensor) -> Tensor:
        """The start as the model's own `.to()` would have left it, so that a cast alone is no movement."""
        if (self._cast.device, self._cast.dtype) != (tensor.device, tensor.dtype):
            self._follow(tensor)
        return self._cast

    def _follow(self, tensor: Tensor) -> None:
        if not tensor.is_meta:
            self.exact = self.exact.to(tensor.device)  # frees the device that the model has left
        # The first dtype is kept beside the cast, or a spell in half precision would round the start for good.
        self._cast = self.exact.to(tensor.device, tensor.dtype)
        self._finite = tensor.is_meta or tensor.layout != torch.strided or bool(self._cast.isfinite().all())

    def distance(self, tensor: Tensor) -> Tensor:
        start = self.like(tensor)
        # In half precision a small difference squares to zero, and a large sum overflows.
        wide = tensor.dtype.itemsize >= 4 and (tensor.is_floating_point() or tensor.is_complex())
        difference = (tensor if wide else tensor.to(torch.promote_types(tensor.dtype, torch.float32))) - start
        if not self._finite:  # a mask of -inf that has stayed so is at no distance, though inf - inf is NaN
            difference = difference.masked_fill(_same(tensor, start) & ~start.isfinite(), 0)
        if difference.is_complex():
            difference = torch.view_as_real(difference)
        return difference.square().sum()

    def equals(self, tensor: Tensor) -> bool:
        if tensor.is_meta:
            raise InputError(f"{self.names[0]} is on the meta device, so it has no values")
        return bool(_same(tensor.detach().to_dense(), self.like(tensor).to_dense()).all())

    def to_write(self, tensor: Tensor) -> Tensor | None:
        if tensor.is_meta:
            raise InputError(f"{self.names[0]} is on the meta device, so it cannot be restored")
        strides = zip(tensor.shape, tensor.stride(), strict=True) if tensor.layout == torch.strided else ()
        if not any(stride == 0 and size > 1 for size, stride in strides):
            return self.like(tensor)
        if self.equals(tensor):
            return None
        raise InputError(f"{self.names[0]} is an expanded view, whose elements share memory, so it cannot be restored")

    def write(self, tensor: Tensor, start: Tensor) -> None:
        # A tensor that was made in inference mode can be written only there.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(start)


def _same(one: Tensor, other: Tensor) -> Tensor:
    return (one == other) | (one.isnan() & other.isnan())
