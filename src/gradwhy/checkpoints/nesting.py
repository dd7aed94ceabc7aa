"""Find every tensor in whatever was given to `torch.save`, and tell the weights from the state of the training."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gradwhy.checkpoints import rebuild
from gradwhy.checkpoints.contents import MAX_NAME, MAX_TENSORS, SAVE_INSTEAD, Checkpoint, Entry, Tensor, Unread
from gradwhy.checkpoints.files import Refusal, Region
from gradwhy.checkpoints.pickles import MAX_OPCODES, Placeholder

MAX_DEPTH = 50
MAX_RANDOM_STATE = 5056  # bytes, of torch's generator for the CPU
# Layouts that a library fixes: in a dict with all of the first keys, the second hold no weights.
_LAYOUTS = [
    ({"state", "param_groups"}, {"state", "param_groups"}),  # torch.optim
    ({"state", "hypers"}, {"state", "hypers"}),  # fastai
    ({"state_dict", "hyper_parameters"}, {"hyper_parameters"}),  # Lightning
]
_LOSS = re.compile(r"(^|[._ /-])loss(es)?(\.\d+)*$", re.IGNORECASE)

_Path = tuple[str, ...]


@dataclass
class _Found:
    path: _Path
    entry: Entry
    aside: bool
    of_module: bool  # a Parameter, or a part of what `Module.state_dict` returned
    requires_grad: bool


def collect(saved: Any, format: str, storages: Iterable[Region]) -> Checkpoint:
    """`storages` are all that the file has, so that a tensor which the search cannot reach is noticed."""
    search = _Search()
    search.visit(saved, (), aside=False, of_module=False)
    if not search.found and isinstance(saved, Placeholder) and not saved.items:
        return Checkpoint(format, lacking=f"it is a pickled `{saved.name}`, with no tensors; {SAVE_INSTEAD}")
    _set_bookkeeping_aside([found for found in search.found if not found.aside])
    root = _root([found for found in search.found if not found.aside])
    checkpoint = Checkpoint(format, root=".".join(root))
    for found in search.found:
        shared = sum(found.path[: depth + 1] == root[: depth + 1] for depth in range(len(root)))
        key = ".".join(found.path[: shared + 1])
        checkpoint.add(".".join(found.path), found.entry, aside_under=key if found.aside else None)
    if not any(isinstance(found.entry, Unread) for found in search.found):  # which would account for them
        reached = {id(found.entry.region) for found in search.found if isinstance(found.entry, Tensor)}
        if lost := sum(id(storage) not in reached for storage in storages):
            checkpoint.add("(other storages)", Unread(f"{lost:,} that belong to no tensor with a name"))
    return checkpoint


def _root(weights: list[_Found]) -> _Path:
    depth = 0
    while weights and all(len(w.path) > depth + 1 and w.path[depth] == weights[0].path[depth] for w in weights):
        depth += 1
    return weights[0].path[:depth] if depth else ()


def _set_bookkeeping_aside(candidates: list[_Found]) -> None:
    """Only whole keys of the outermost dict go, and only if a model is beside them."""
    depth = len(_root(candidates))
    if any(len(found.path) == depth + 1 and "." in found.path[depth] for found in candidates):
        return  # it is a state dict itself
    weights = [found for found in candidates if not _is_bookkeeping(found)]
    keys = {found.path[: depth + 1] for found in weights}
    if any(len(found.path) > depth + 1 or isinstance(found.entry, Unread) for found in weights):
        for found in candidates:
            found.aside = found.path[: depth + 1] not in keys


def _is_bookkeeping(found: _Found) -> bool:
    tensor = found.entry
    if found.of_module or isinstance(tensor, Unread) or len(tensor.shape) > 1:
        return False
    loss = _LOSS.search(".".join(found.path)) is not None
    if found.requires_grad:  # a file has no `grad_fn`, so only its name tells a loss from a learned temperature
        return loss and tensor.shape in ((), (1,))
    return loss or not tensor.shape or is_random_state(tensor)


def is_random_state(entry: Entry) -> bool:
    if isinstance(entry, Unread) or (isinstance(entry, Tensor) and entry.opaque):
        return False
    return len(entry.shape) == 1 and entry.dtype.name.startswith("uint") and entry.size <= MAX_RANDOM_STATE


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    if not isinstance(value, Placeholder):
        return list(enumerate(value)) if isinstance(value, list | tuple) else []
    if value.name == "collections.OrderedDict" and value.arguments:  # as Python 2 wrote it
        return list(value.arguments[0])
    children = list(value.items.items())
    if isinstance(value.state, dict):
        children += [(key, child) for key, child in value.state.items() if key not in value.items]
    elif value.state is not None:
        children.append(("state", value.state))
    return children + list(enumerate(value.arguments, len(value.items)))


def _as_model(value: Any) -> Unread | None:
    state = value.state if isinstance(value, Placeholder) and isinstance(value.state, dict) else {}
    parts = [state.get(key) for key in ("_parameters", "_modules")]
    if any(part.items if isinstance(part, Placeholder) else part for part in parts):
        return Unread(f"a whole pickled model (`{value.name}`)", SAVE_INSTEAD)
    return None


class _Search:
    def __init__(self) -> None:
        self.found: list[_Found] = []
        self._closed: dict[int, Any] = {}  # containers that are being visited, or that turned out to hold no tensors
        self._visits = 0

    def visit(self, value: Any, path: _Path, *, aside: bool, of_module: bool) -> None:
        if value is None or isinstance(value, str | int | float) or id(value) in self._closed:
            return
        before = len(self.found)
        built = rebuild.tensor_of(value)
        entry = built.entry if built else None if aside else _as_model(value)
        children = _children(built.attributes if built else None if entry else value)
        if children and len(path) > MAX_DEPTH:
            entry, children = Unread("contents that are nested too deeply"), []
        if entry:
            built = built or rebuild.Built(entry)
            found = _Found(path, entry, aside or built.token, of_module or built.parameter, built.requires_grad)
            self.found.append(found)
        self._visits += len(children)
        if len(self.found) > MAX_TENSORS or self._visits > MAX_OPCODES:
            raise Refusal(f"it has over {MAX_TENSORS:,} tensors, or its contents are repeated too often")
        names = [str(k)[: MAX_NAME + 1] if isinstance(k, str | int) else f"?{n}" for n, (k, _) in enumerate(children)]
        heads = [name.partition(".")[0] for name in names]  # a layout may have been flattened
        not_weights = {key for marks, keys in _LAYOUTS if marks.issubset(heads) for key in keys}
        of_module |= isinstance(value, Placeholder) and value.name == "collections.OrderedDict" and bool(value.state)
        self._closed[id(value)] = value
        for name, head, (_, child) in zip(names, heads, children, strict=True):
            self.visit(child, (*path, name), aside=aside or head in not_weights, of_module=of_module)
        if len(self.found) > before:
            del self._closed[id(value)]
