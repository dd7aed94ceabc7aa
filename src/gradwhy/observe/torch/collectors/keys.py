"""The keys of a checkpoint, and how they differ from a module's names."""

from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from gradwhy.evidence.loads import Renaming
from gradwhy.text import masking

Shapes = dict[str, tuple[int, ...]]

CANDIDATES = 3  # names tried for each ending of a key, as `weight` alone fits a great many


def _items(state: Any) -> list[tuple[Any, Any]]:
    """A dict's own methods, as overrides would run the user's code."""
    return list(dict.items(state)) if issubclass(type(state), dict) else []


def tensors_of(state: object) -> dict[str, Tensor]:
    return {key: value for key, value in _items(state) if type(key) is str and issubclass(type(value), Tensor)}


def entries_of(state: object) -> dict[str, dict[str, Tensor]]:
    """The dicts of tensors one level down, as in `{"model": ..., "epoch": 3}`."""
    return {key: tensors for key, value in _items(state)[:64] if type(key) is str and (tensors := tensors_of(value))}


def shapes_of(tensors: dict[str, Tensor]) -> Shapes:
    return {key: tuple(t.shape) for key, t in tensors.items() if not (nn.parameter.is_lazy(t) or t.is_nested)}


def memory(tensor: Tensor | None) -> object:
    """What stays the same when a state is renamed or taken again. None if it has no plain memory."""
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return None
    return tensor.untyped_storage()


def same_shape(unused: Shapes, missed: Shapes, renaming: Renaming | None) -> list[str]:
    """The missed names for which there is an unused key of the same shape, a different one for each."""
    left, found = Counter(unused.values()), []
    renamed = {renaming.new + key.removeprefix(renaming.old) for key in unused} if renaming else set()
    for name in sorted(missed, key=lambda name: name not in renamed):
        if left[missed[name]]:
            left[missed[name]] -= 1
            found.append(name)
    return found


def best_renaming(unused: Shapes, missed: Shapes) -> Renaming | None:
    by_ending: defaultdict[tuple[str, tuple[int, ...]], list[str]] = defaultdict(list)
    for name, shape in missed.items():
        for ending in _endings(name):
            by_ending[ending, shape].append(name)
    votes: Counter[tuple[str, str]] = Counter()
    examples: dict[tuple[str, str], str] = {}
    for key, shape in unused.items():
        for ending in _endings(key):
            for name in by_ending.get((ending, shape), [])[:CANDIDATES]:
                change = key.removesuffix(ending), name.removesuffix(ending)
                votes[change] += 1
                examples.setdefault(change, key)
    if not votes:
        return None
    old, new = max(votes, key=lambda change: (votes[change], -len("".join(change))))
    return Renaming(shown(old), shown(new), votes[old, new], shown(examples[old, new]))


def shown(key: str) -> str:
    return masking.text(key)[:120]


def _endings(key: str) -> list[str]:
    parts = key.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]
