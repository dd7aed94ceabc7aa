"""Compare two checkpoints, tensor by tensor."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from gradwhy.checkpoints import formats, measure, names
from gradwhy.checkpoints.contents import Checkpoint, Entry, Readable, Tensor, Unread
from gradwhy.checkpoints.measure import Advance, Change

Status = Literal["changed", "unchanged", "rounded", "added", "removed", "reshaped", "unread"]
Verdict = Literal["weights-changed", "only-statistics-changed", "structure-changed", "incomplete", "identical"]


@dataclass(frozen=True)
class Source:
    path: str
    format: str
    root: str
    skipped: list[str]


@dataclass(frozen=True)
class Side:
    dtype: str
    shape: tuple[int, ...]
    non_finite: int


@dataclass(frozen=True)
class Row:
    name: str
    status: Status
    old: Side | None = None
    new: Side | None = None
    change: Change | None = None
    reason: str | None = None  # why it is unread
    statistic: bool = False

    @property
    def retyped(self) -> bool:
        return self.old is not None and self.new is not None and self.old.dtype != self.new.dtype


@dataclass(frozen=True)
class Comparison:
    old: Source
    new: Source
    rows: list[Row]
    notes: list[str]
    training_state: dict[str, list[Row]]  # optimizer state and bookkeeping, by the key or file that holds them

    @property
    def state_rows(self) -> list[Row]:
        return [row for rows in self.training_state.values() for row in rows]

    @property
    def verdict(self) -> Verdict:
        if any(row.status == "changed" and not row.statistic for row in self.rows):
            return "weights-changed"
        if any(row.status in ("added", "removed", "reshaped") or row.retyped for row in self.rows):
            return "structure-changed"
        if any(row.status == "unread" for row in self.rows + self.state_rows):
            return "incomplete"
        return "only-statistics-changed" if any(row.status == "changed" for row in self.rows) else "identical"


def compare(old_path: Path, new_path: Path, progress: Callable[[int, int], None]) -> Comparison:
    """`progress` is told the bytes read so far, and their total."""
    old_file, new_file = formats.read(old_path), formats.read(new_path)
    # Formats differ in what they tell of a tensor, and in doubt it is a weight.
    old_file.count_as_weights(new_file.entries | new_file.weights())
    new_file.count_as_weights(old_file.entries | old_file.weights())
    old, new, notes = names.align(old_file.weights(), new_file.weights())
    if old_file.format == new_file.format == "mxnet" and not old.keys() & new.keys():
        notes.append("`export` names a weight `dense0_weight`, and `save_parameters` `0.weight`; save both one way")
    entries = [entry for side in (old, new, old_file.aside, new_file.aside) for entry in side.values()]
    total = sum(entry.size for entry in entries if isinstance(entry, Readable))
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress(done, total)

    order = list(new | old)
    if new_file.format in ("safetensors", "torch-distributed"):  # which do not keep the model's order
        order.sort(key=names.natural_order)
    rows = [_row(name, old.get(name), new.get(name), advance) for name in order]
    keys, state = old_file.keys | new_file.keys, defaultdict(list)
    for name in new_file.aside | old_file.aside:
        state[keys[name]].append(_row(name, old_file.aside.get(name), new_file.aside.get(name), advance))
    return Comparison(_source(old_path, old_file), _source(new_path, new_file), rows, notes, state)


def _source(path: Path, checkpoint: Checkpoint) -> Source:
    keys = dict.fromkeys(checkpoint.keys[name] for name in checkpoint.aside)
    return Source(str(path), checkpoint.format, checkpoint.root, list(keys))


def _row(name: str, old: Entry | None, new: Entry | None, advance: Advance) -> Row:
    statistic = names.is_statistic(name) or any(isinstance(entry, Tensor) and entry.statistic for entry in (old, new))
    statistic |= all(_is_counter(entry) for entry in (old, new) if entry)
    row = partial(Row, name, statistic=statistic)
    if isinstance(old, Readable) and isinstance(new, Readable) and old.shape == new.shape:
        change = measure.between(old, new, advance)
        status: Status = "changed" if change.beyond_rounding else "rounded" if change.changed else "unchanged"
        return row(status, _side(old, change.old_non_finite), _side(new, change.new_non_finite), change)
    before, after = (_side(e, measure.non_finite(e, advance)) if isinstance(e, Readable) else None for e in (old, new))
    if reason := next((entry.what for entry in (new, old) if isinstance(entry, Unread)), None):
        return row("unread", before, after, reason=reason)
    return row("added" if old is None else "removed" if new is None else "reshaped", before, after)


def _is_counter(entry: Entry) -> bool:
    """No gradient trains a lone whole number."""
    return isinstance(entry, Readable) and not entry.shape and not entry.dtype.epsilon


def _side(tensor: Readable, non_finite: int) -> Side:
    return Side(tensor.dtype.name, tensor.shape, non_finite)
