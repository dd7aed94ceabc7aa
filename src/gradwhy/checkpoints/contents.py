"""What every reader returns: tensors that are described and checked, and not yet read."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import IO

import numpy as np

from gradwhy.checkpoints.dtypes import Array, DType
from gradwhy.checkpoints.files import Refusal, Region, reading, whole_numbers

CHUNK = 1 << 17  # elements
MAX_TENSORS = 250_000
MAX_NAME = 500
MAX_TOKEN = 64  # bytes that are few enough to be a word, a date or a digest
MAX_HELD = 1 << 28  # bytes kept in memory beyond what the file's size accounts for
SAVE_INSTEAD = "save `model.state_dict()` instead"


def column_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[:axis]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Tensor:
    region: Region
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements; None is row-major
    offset: int = 0  # in bytes
    conjugate: bool = False  # torch saves lazy conjugation and negation as flags
    negative: bool = False
    statistic: bool = False  # the format says so, whatever its name
    opaque: bool = False  # bytes that may encode anything, such as a file saved inside this one

    def __post_init__(self) -> None:
        whole_numbers(self.offset, *self.shape, *self.strides or ())
        if len(self.shape) > 32:
            raise Refusal("a tensor has more than 32 dimensions")
        if self.elements and self.offset + self._span() * self.dtype.size > self.region.size:
            raise Refusal(f"it is corrupt (a tensor of shape {list(self.shape)} does not fit in its data)")
        on_disk = self.region.path.stat().st_size if self.region.path else self.region.size
        if not self._row_major() and self._span() * self.dtype.size > on_disk * 4 + MAX_HELD:
            raise Refusal("a transposed tensor would unpack to far more than the file's size; save it uncompressed")

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.elements * self.dtype.size

    @property
    def work(self) -> int:
        """The bytes that reading it goes through."""
        return max(self.size, self._span() * self.dtype.size) + self.offset * self.region.compressed

    def chunks(self) -> Iterator[Array]:
        """The values in row-major order, CHUNK at a time."""
        if not self.elements:
            return
        with reading(self.region.path or Path()), self.region.open_at(self.offset) as file:
            view = None
            if self.strides is not None and not self._row_major():
                steps = [step * self.dtype.size * (n > 1) for n, step in zip(self.shape, self.strides, strict=True)]
                view = np.lib.stride_tricks.as_strided(self._read(file, self._span()), self.shape, steps)
            for start in range(0, self.elements, CHUNK):
                count = min(CHUNK, self.elements - start)
                bits = self._read(file, count) if view is None else view.flat[start : start + count]
                values = self.dtype.decode(bits)
                values = values.conj() if self.conjugate else values
                yield -values if self.negative else values

    def _read(self, file: IO[bytes], count: int) -> Array:
        data = file.read(count * self.dtype.size)
        if len(data) < count * self.dtype.size:
            raise Refusal("it is truncated (a tensor's data ends early)")
        stored = np.dtype(self.dtype.stored).newbyteorder(">" if self.region.big_endian else "<")
        return np.frombuffer(data, stored).astype(self.dtype.stored, copy=False)

    def _span(self) -> int:
        """The number of stored elements from the first that is used to the last."""
        if self.strides is None:
            return self.elements
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def _row_major(self) -> bool:
        steps = enumerate(self.strides or ())
        return all(self.shape[axis] == 1 or step == math.prod(self.shape[axis + 1 :]) for axis, step in steps)


@dataclass(frozen=True)
class Sharded:
    """A tensor that is stored in parts, each with the index of its first element."""

    folder: Path
    dtype: DType
    shape: tuple[int, ...]
    parts: list[tuple[tuple[int, ...], Tensor]]  # in order

    def __post_init__(self) -> None:
        for corner, part in self.parts:
            beyond = any(start + n > limit for start, n, limit in zip(corner, part.shape, self.shape, strict=True))
            if part.dtype is not self.dtype or (beyond and part.elements):
                raise Refusal("it is corrupt (a shard does not fit its tensor)")

    @property
    def size(self) -> int:
        return sum(part.size for _, part in self.parts)

    def chunks(self) -> Iterator[Array]:
        """As `Tensor.chunks`, wherever the parts end."""
        held: Array | None = None
        for values in self._runs():
            held = values if held is None or not held.size else np.concatenate([held, values])
            while held.size >= CHUNK:
                yield held[:CHUNK]
                held = held[CHUNK:]
        if held is not None and held.size:
            yield held

    def _runs(self) -> Iterator[Array]:
        parts = [(corner, part) for corner, part in self.parts if part.elements]
        rows = accumulate((part.shape[0] if part.shape else 1 for _, part in parts), initial=0)
        follow_on = all(corner[:1] in ((), (row,)) for (corner, _), row in zip(parts, rows, strict=False))
        if follow_on and all(part.shape[1:] == self.shape[1:] for _, part in parts):
            for _, part in parts:
                yield from part.chunks()
            return
        with reading(self.folder):
            whole = np.empty(self.shape, next(parts[0][1].chunks()).dtype)
            filled = np.zeros(self.shape, bool)
            for corner, part in parts:
                box = tuple(slice(start, start + n) for start, n in zip(corner, part.shape, strict=True))
                whole[box], filled[box] = np.concatenate(list(part.chunks())).reshape(part.shape), True
            if not filled.all():
                raise Refusal("it is corrupt (the shards of a tensor overlap)")
        yield whole.ravel()


@dataclass(frozen=True)
class Unread:
    """Something that may hold weights, and whose values cannot be had. It is reported, never dropped."""

    what: str
    remedy: str = ""  # given if only running the file's code would yield the values


Readable = Tensor | Sharded
Entry = Readable | Unread


@dataclass
class Checkpoint:
    format: str
    entries: dict[str, Entry] = field(default_factory=dict)
    aside: dict[str, Entry] = field(default_factory=dict)  # optimizer state and bookkeeping
    keys: dict[str, str] = field(default_factory=dict)  # the key or file that holds each of those
    root: str = ""  # the key under which all the weights were found
    files: set[Path] = field(default_factory=set)  # those that were read
    lacking: str = ""  # what to say if weights were expected of it

    def add(self, name: str, entry: Entry, *, aside_under: str | None = None) -> None:
        if len(name) > MAX_NAME or len(self.entries) + len(self.aside) >= MAX_TENSORS:
            raise Refusal(f"it has over {MAX_TENSORS:,} tensors, or a name of over {MAX_NAME} characters")
        if name in self.entries or name in self.aside:
            raise Refusal(f"two tensors are named `{name}`")
        if aside_under is None:
            self.entries[name] = entry
        else:
            self.aside[name], self.keys[name] = entry, aside_under

    def account_for(self, path: Path, used: int, name: str = "(rest of the file)") -> None:
        if (left := path.stat().st_size - used) > 0:
            self.add(name, Unread(f"{left:,} bytes that belong to no tensor, as another save would leave"))

    def weights(self) -> dict[str, Entry]:
        """By their names below the root."""
        below = {name.removeprefix(f"{self.root}." if self.root else ""): entry for name, entry in self.entries.items()}
        return below if len(below) == len(self.entries) else self.entries

    def count_as_weights(self, names: Collection[str]) -> None:
        for name in [name for name in self.aside if name in names]:
            self.entries[name] = self.aside.pop(name)
            while self.root and not name.startswith(f"{self.root}."):
                self.root = self.root.rpartition(".")[0]
