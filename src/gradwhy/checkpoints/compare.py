"""Compare two checkpoints, tensor by tensor."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from gradwhy.checkpoints import formats, measure, names
from gradwhy.checkpoints.contents import Checkpoint, Entry, Tensor, Unread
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

    @property
    def verdict(self) -> Verdict:
        if any(row.status == "changed" and not row.statistic for row in self.rows):
            return "weights-changed"
        if any(row.status in ("added", "removed", "reshaped") or row.retyped for row in self.rows):
            return "structure-changed"
        if any(row.status == "unread" for row in self.rows):
            return "incomplete"
        return "only-statistics-changed" if any(row.status == "changed" for row in self.rows) else "identical"


def compare(old_path: Path, new_path: Path, progress: Callable[[int, int], None]) -> Comparison:
    """`progress` is told the bytes read so far, and their total."""
    with ExitStack() as files:
        old_file, new_file = formats.read(old_path, files), formats.read(new_path, files)
        old, new, notes = names.align(old_file.entries, new_file.entries)
        if old_file.format == new_file.format == "mxnet" and not old.keys() & new.keys():
            notes.append("`export` names a weight `dense0_weight`, and `save_parameters` `0.weight`; save both one way")
        total = sum(entry.size for entry in (*old.values(), *new.values()) if isinstance(entry, Tensor))
        done = 0

        def advance(size: int) -> None:
            nonlocal done
            done += size
            progress(done, total)

        order = list(new | old)
        if new_file.format == "safetensors":  # which does not keep the model's order
            order.sort(key=names.natural_order)
        rows = [_row(name, old.get(name), new.get(name), advance) for name in order]
    return Comparison(_source(old_path, old_file), _source(new_path, new_file), rows, notes)


def _source(path: Path, checkpoint: Checkpoint) -> Source:
    return Source(str(path), checkpoint.format, checkpoint.root, checkpoint.skipped)


def _row(name: str, old: Entry | None, new: Entry | None, advance: Advance) -> Row:
    statistic = names.is_statistic(name) or any(isinstance(entry, Tensor) and entry.statistic for entry in (old, new))
    row = partial(Row, name, statistic=statistic)
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape:
        change = measure.between(old, new, advance)
        status: Status = "changed" if change.beyond_rounding else "rounded" if change.changed else "unchanged"
        return row(status, _side(old, change.old_non_finite), _side(new, change.new_non_finite), change)
    before, after = (_side(e, measure.non_finite(e, advance)) if isinstance(e, Tensor) else None for e in (old, new))
    if reason := next((entry.what for entry in (new, old) if isinstance(entry, Unread)), None):
        return row("unread", before, after, reason=reason)
    return row("added" if old is None else "removed" if new is None else "reshaped", before, after)


def _side(tensor: Tensor, non_finite: int) -> Side:
    return Side(tensor.dtype.name, tensor.shape, non_finite)
