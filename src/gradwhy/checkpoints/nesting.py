"""Find the weights in whatever was given to `torch.save`."""

import re
from collections.abc import Callable, Collection
from typing import Any

from gradwhy.checkpoints.contents import MAX_NAME, MAX_TENSORS, SAVE_INSTEAD, Checkpoint, Entry, Refusal, Unread
from gradwhy.checkpoints.pickles import MAX_OPCODES, Placeholder

MAX_DEPTH = 50
# Whole words of a key. The first are never a model; the second can be one (a loss with weights), but not as a tensor.
_TRAINING_STATE = re.compile(
    r"(^|_)(optim|optimi[sz]ers?|opt_state|schedulers?|rng|random_states?|hyper_parameters|hparams|callbacks|loops"
    r"|metrics|history|losses)(_|$)"
)
_PROGRESS = re.compile(r"(^|_)(loss|acc|accuracy|score|metric|epoch|step|iter|iteration|lr|seed)(_|$)")

_Found = list[tuple[tuple[str, ...], Entry]]


def collect(saved: Any, as_entry: Callable[[Placeholder], Entry | None], format: str) -> Checkpoint:
    search = _Search(as_entry)
    found = search.visit(saved, ())
    if not found and isinstance(saved, Placeholder) and not _children(saved):
        raise Refusal(f"it is a pickled `{saved.name}`, which only its own code can load; {SAVE_INSTEAD}")
    depth = 0
    while found and all(len(path) > depth + 1 and path[depth] == found[0][0][depth] for path, _ in found):
        depth += 1
    checkpoint = Checkpoint(format, root=".".join(found[0][0][:depth]) if depth else "", skipped=search.skipped)
    for path, entry in found:
        checkpoint.add(".".join(path[depth:]), entry)
    return checkpoint


def _children(value: Any) -> Collection[tuple[Any, Any]]:
    if isinstance(value, Placeholder):
        if value.name == "collections.OrderedDict" and value.arguments:  # as Python 2 wrote it
            return list(value.arguments[0])
        value = value.items
    if isinstance(value, dict):
        return value.items()
    return list(enumerate(value)) if isinstance(value, list | tuple) else ()


def _as_model(value: Placeholder) -> Unread | None:
    parts = [value.state.get(key) for key in ("_parameters", "_modules")] if isinstance(value.state, dict) else []
    if any(part.items if isinstance(part, Placeholder) else part for part in parts):
        return Unread(f"a whole pickled model (`{value.name}`)", SAVE_INSTEAD)
    return None


class _Search:
    def __init__(self, as_entry: Callable[[Placeholder], Entry | None]) -> None:
        self.skipped: list[str] = []
        self._as_entry = as_entry
        self._closed: set[int] = set()  # containers that are being visited, or that turned out to hold no weights
        self._visits = 0
        self._entries = 0

    def visit(self, value: Any, path: tuple[str, ...]) -> _Found:
        if not isinstance(value, Placeholder | dict | list | tuple) or id(value) in self._closed:
            return []
        if isinstance(value, Placeholder) and (entry := self._as_entry(value) or _as_model(value)):
            self._entries += 1
            if self._entries > MAX_TENSORS:
                raise Refusal(f"it has over {MAX_TENSORS:,} tensors")
            return [(path, entry)]
        children = _children(value)
        self._visits += len(children)
        if len(path) > MAX_DEPTH or self._visits > MAX_OPCODES:
            raise Refusal("its contents are nested too deeply, or repeated too often, to be a checkpoint")
        self._closed.add(id(value))
        found: _Found = []
        for key, child in children:
            name = str(key)[: MAX_NAME + 1] if isinstance(key, str | int) else "?"
            found += self.visit(child, (*path, name))
        if found:
            self._closed.remove(id(value))
        if isinstance(value, dict | Placeholder) and any(key == "param_groups" for key, _ in children):
            self._skip(path, found)
            return []
        return self._weights(found, len(path))

    def _weights(self, found: _Found, depth: int) -> _Found:
        """Drop what a training loop saves beside its state dicts. In a state dict itself, any name is a weight's."""
        if all(len(path) == depth + 1 and not isinstance(entry, Unread) for path, entry in found):
            return found
        weights = []
        for path, entry in found:
            key = path[depth].lower()
            loose = len(path) == depth + 1 or (len(path) == depth + 2 and path[-1].isdecimal())
            if "." not in key and (_TRAINING_STATE.search(key) or (loose and _PROGRESS.search(key))):
                self._skip(path[: depth + 1], found)
            else:
                weights.append((path, entry))
        return weights

    def _skip(self, path: tuple[str, ...], found: _Found) -> None:
        name = ".".join(path)[:MAX_NAME] or "optimizer state"
        if found and self.skipped[-1:] != [name]:
            self.skipped.append(name)
