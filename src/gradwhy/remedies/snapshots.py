"""A true copy of a model's weights: to pull towards, to compare with, and to go back to."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Protocol

from gradwhy.config import matches
from gradwhy.errors import InputError
from gradwhy.remedies.arguments import comes_from
from gradwhy.text import words

Weight = Any  # a torch tensor or a Gluon parameter


class _Copy(Protocol):
    """One weight's starting value, under every name that the model has for it. Each framework has its own."""

    names: list[str]
    shape: tuple[int, ...]

    def misfit(self, weight: Weight) -> str | None:
        """How it has changed, other than in shape, so that the copy no longer applies."""

    def distance(self, weight: Weight) -> Any: ...

    def equals(self, weight: Weight) -> bool: ...

    def to_write(self, weight: Weight) -> Any:
        """The start, checked and converted; None if it need not be written."""

    def write(self, weight: Weight, start: Any) -> None: ...


class Snapshot:
    """A model's parameters and buffers as they were. It shares no memory with the model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        framework = _framework(model)
        self._parameters = _copy(framework.Copy, framework.weights(model, buffers=False))
        self._buffers = _copy(framework.Copy, framework.weights(model, buffers=True))
        self._selections: dict[str, set[str]] = {}
        if not self._parameters:
            raise InputError(f"snapshot: {type(model).__name__} has no parameters")

    def distance(self, glob: str | None = None) -> Any:
        """The squared L2 distance from the start, over all parameters or those that match. It is differentiable."""
        pairs = self._parameter_pairs()
        if glob is not None:
            selected = self._select(glob)
            pairs = [(copy, tensor) for copy, tensor in pairs if copy.names[0] in selected]
        return _framework(self._model).total([copy.distance(tensor) for copy, tensor in pairs])

    def changed(self) -> list[str]:
        """The parameters whose values differ from the start, in the model's order. A tied one is named once."""
        return [copy.names[0] for copy, tensor in self._parameter_pairs() if not copy.equals(tensor)]

    def restore(self, *, buffers: bool = True) -> None:
        """Write the start back in place, so that optimizers stay valid. If any of it cannot be written, none is."""
        pairs = self._parameter_pairs()
        if buffers:
            try:
                pairs += _pair("buffer", self._buffers, _framework(self._model).weights(self._model, buffers=True))
            except InputError as error:
                raise InputError(f"{error}; restore(buffers=False) leaves buffers alone") from None
        # Every check and every conversion comes before the first write.
        starts = [copy.to_write(tensor) for copy, tensor in pairs]
        for (copy, tensor), start in zip(pairs, starts, strict=True):
            if start is not None:
                copy.write(tensor, start)

    def _parameter_pairs(self) -> list[tuple[_Copy, Weight]]:
        # Looked up by name each time: `load_state_dict(assign=True)` and some moves replace the objects.
        return _pair("parameter", self._parameters, _framework(self._model).weights(self._model, buffers=False))

    def _select(self, glob: str) -> set[str]:
        if not isinstance(glob, str):
            raise InputError(f"distance(glob) needs a string such as 'encoder.*', not {type(glob).__name__}")
        if glob not in self._selections:
            selected = {copy.names[0] for name, copy in self._parameters.items() if matches(name, glob)}
            if not selected:
                raise InputError(f"no parameter matches {glob!r}; {words.nearest(glob, self._parameters)}")
            self._selections[glob] = selected
        return self._selections[glob]

    def __repr__(self) -> str:
        return f"<Snapshot of {type(self._model).__name__}>"


def snapshot(model: Any) -> Snapshot:
    """A true copy of the model as it is now, with `distance()`, `changed()` and `restore()`."""
    return Snapshot(model)


def _framework(model: object) -> ModuleType:
    """Not kept on the snapshot, because a module cannot be pickled or deep-copied."""
    if comes_from("torch", model):
        from gradwhy.remedies.torch import copies as for_torch

        if isinstance(model, for_torch.MODEL):
            return for_torch
    elif comes_from("mxnet", model):
        from gradwhy.remedies.mxnet import copies as for_mxnet

        if isinstance(model, for_mxnet.MODEL):
            return for_mxnet
        raise InputError(f"snapshot(model) needs a gluon.Block, not {type(model).__name__}")
    raise InputError(f"snapshot(model) needs a torch.nn.Module, not {type(model).__name__}; a gluon.Block also works")


def _copy(make: Callable[[Weight, list[str]], _Copy], named: Iterable[tuple[str, Weight]]) -> dict[str, _Copy]:
    by_identity: dict[int, _Copy] = {}
    copies = {}
    for name, tensor in named:
        if id(tensor) in by_identity:
            by_identity[id(tensor)].names.append(name)
        else:
            by_identity[id(tensor)] = make(tensor, [name])
        copies[name] = by_identity[id(tensor)]
    return copies


def _pair(kind: str, copies: dict[str, _Copy], named: Iterable[tuple[str, Weight]]) -> list[tuple[_Copy, Weight]]:
    """Each distinct tensor of the model with its copy, provided that the model is still built as it was."""
    tensors = dict(named)
    for name in copies:
        if name not in tensors:
            raise InputError(f"{kind} {name} was removed from the model after the snapshot")
    pairs: dict[int, tuple[_Copy, Weight]] = {}
    for name, tensor in tensors.items():
        if name not in copies:
            raise InputError(f"{kind} {name} was added to the model after the snapshot")
        copy = copies[name]
        if (shape := tuple(tensor.shape)) != copy.shape:
            raise InputError(f"{kind} {name} changed its shape from {copy.shape} to {shape} after the snapshot")
        if misfit := copy.misfit(tensor):
            raise InputError(f"{kind} {name} {misfit} after the snapshot")
        # `.to()` unties shared buffers by itself, so only a parameter's lost tie means that the model has changed.
        if kind == "parameter" and tensor is not tensors[copy.names[0]]:
            raise InputError(f"{kind} {name} was untied from {copy.names[0]} after the snapshot")
        first, _ = pairs.setdefault(id(tensor), (copy, tensor))
        if first is not copy:
            raise InputError(f"{kind} {name} was tied to {first.names[0]} after the snapshot")
    return list(pairs.values())
