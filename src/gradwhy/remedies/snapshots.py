"""A true copy of a model's weights: to pull towards, to compare with, and to go back to."""

import difflib
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gradwhy.config import matches
from gradwhy.errors import InputError


class _Copy:
    """One tensor's starting value, under every name that the model has for it."""

    def __init__(self, tensor: Tensor, names: list[str]) -> None:
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"snapshot: {names[0]} has no values yet; run the lazy module once first")
        if tensor.is_meta:
            raise InputError(f"snapshot: {names[0]} is on the meta device, so it has no values to copy")
        self.names = names
        self.exact = tensor.detach().clone()
        self._follow(self.exact)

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


class Snapshot:
    """A model's parameters and buffers as they were. It shares no memory with the model."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"snapshot(model) needs a torch.nn.Module, not {type(model).__name__}")
        self._model = model
        self._parameters = _copy(model.named_parameters(remove_duplicate=False))
        self._buffers = _copy(model.named_buffers(remove_duplicate=False))
        self._selections: dict[str, set[str]] = {}
        if not self._parameters:
            raise InputError(f"snapshot: {type(model).__name__} has no parameters")

    def distance(self, glob: str | None = None) -> Tensor:
        """The squared L2 distance from the start, over all parameters or those that match. It is differentiable."""
        pairs = self._parameter_pairs()
        if glob is not None:
            selected = self._select(glob)
            pairs = [(copy, tensor) for copy, tensor in pairs if copy.names[0] in selected]
        parts = [copy.distance(tensor) for copy, tensor in pairs]
        # A stack is one node, where a running sum would look like a loss term for every parameter.
        return torch.stack([part.to(parts[0].device) for part in parts]).sum()

    def changed(self) -> list[str]:
        """The parameters whose values differ from the start, in the model's order. A tied one is named once."""
        return [copy.names[0] for copy, tensor in self._parameter_pairs() if not copy.equals(tensor)]

    def restore(self, *, buffers: bool = True) -> None:
        """Write the start back in place, so that optimizers stay valid. If any of it cannot be written, none is."""
        pairs = self._parameter_pairs()
        if buffers:
            try:
                pairs += _pair("buffer", self._buffers, self._model.named_buffers(remove_duplicate=False))
            except InputError as error:
                raise InputError(f"{error}; restore(buffers=False) leaves buffers alone") from None
        # Every check and every conversion comes before the first write.
        writes = [(tensor, copy.like(tensor)) for copy, tensor in pairs if _needs_writing(copy, tensor)]
        for tensor, start in writes:
            # A tensor that was made in inference mode can be written only there.
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(start)

    def _parameter_pairs(self) -> list[tuple[_Copy, Tensor]]:
        # Looked up by name each time: `load_state_dict(assign=True)` and some moves replace the objects.
        return _pair("parameter", self._parameters, self._model.named_parameters(remove_duplicate=False))

    def _select(self, glob: str) -> set[str]:
        if not isinstance(glob, str):
            raise InputError(f"distance(glob) needs a string such as 'encoder.*', not {type(glob).__name__}")
        if glob not in self._selections:
            selected = {copy.names[0] for name, copy in self._parameters.items() if matches(name, glob)}
            if not selected:
                nearest = difflib.get_close_matches(glob, self._parameters, n=5, cutoff=0)
                raise InputError(f"no parameter matches {glob!r}; the nearest are {', '.join(nearest)}")
            self._selections[glob] = selected
        return self._selections[glob]

    def __repr__(self) -> str:
        return f"<Snapshot of {type(self._model).__name__}>"


def snapshot(model: nn.Module) -> Snapshot:
    """A true copy of the model as it is now, with `distance()`, `changed()` and `restore()`."""
    return Snapshot(model)


def _copy(named: Iterable[tuple[str, Tensor]]) -> dict[str, _Copy]:
    by_identity: dict[int, _Copy] = {}
    copies = {}
    for name, tensor in named:
        if id(tensor) in by_identity:
            by_identity[id(tensor)].names.append(name)
        else:
            by_identity[id(tensor)] = _Copy(tensor, [name])
        copies[name] = by_identity[id(tensor)]
    return copies


def _pair(kind: str, copies: dict[str, _Copy], named: Iterable[tuple[str, Tensor]]) -> list[tuple[_Copy, Tensor]]:
    """Each distinct tensor of the model with its copy, provided that the model is still built as it was."""
    tensors = dict(named)
    for name in copies:
        if name not in tensors:
            raise InputError(f"{kind} {name} was removed from the model after the snapshot")
    pairs: dict[int, tuple[_Copy, Tensor]] = {}
    for name, tensor in tensors.items():
        if name not in copies:
            raise InputError(f"{kind} {name} was added to the model after the snapshot")
        copy = copies[name]
        if tensor.shape != copy.exact.shape:
            raise InputError(
                f"{kind} {name} changed its shape from {tuple(copy.exact.shape)} to {tuple(tensor.shape)} "
                "after the snapshot"
            )
        if tensor.layout != copy.exact.layout:
            raise InputError(f"{kind} {name} changed its layout to {tensor.layout} after the snapshot")
        # `.to()` unties shared buffers by itself, so only a parameter's lost tie means that the model has changed.
        if kind == "parameter" and tensor is not tensors[copy.names[0]]:
            raise InputError(f"{kind} {name} was untied from {copy.names[0]} after the snapshot")
        first, _ = pairs.setdefault(id(tensor), (copy, tensor))
        if first is not copy:
            raise InputError(f"{kind} {name} was tied to {first.names[0]} after the snapshot")
    return list(pairs.values())


def _needs_writing(copy: _Copy, tensor: Tensor) -> bool:
    if tensor.is_meta:
        raise InputError(f"{copy.names[0]} is on the meta device, so it cannot be restored")
    if tensor.layout != torch.strided:
        return True
    if not any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        return True
    if copy.equals(tensor):
        return False
    raise InputError(f"{copy.names[0]} is an expanded view, whose elements share memory, so it cannot be restored")


def _same(one: Tensor, other: Tensor) -> Tensor:
    return (one == other) | (one.isnan() & other.isnan())
