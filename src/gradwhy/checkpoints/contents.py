"""What every reader returns: tensors that are described and checked, and not yet read."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from gradwhy.checkpoints.dtypes import Array, DType
from gradwhy.errors import InputError
from gradwhy.words import printable

CHUNK = 1 << 17  # elements
MAX_TENSORS = 250_000
MAX_NAME = 500
MAX_HELD = 1 << 28  # bytes kept in memory beyond what the file's size accounts for
SAVE_INSTEAD = "save `model.state_dict()` instead"


class Refusal(Exception):
    """Why a file cannot be read. `reading` adds the file's name."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib, json and numpy each have their own ways to fail on damaged bytes
        if isinstance(error, Refusal):
            cause = str(error)
        elif isinstance(error, OSError) and error.strerror:
            cause = error.strerror
        elif isinstance(error, MemoryError):
            cause = "there is not enough memory"
        else:
            cause = f"it is truncated or corrupt ({str(error)[:100] or type(error).__name__})"
        raise InputError(printable(f"cannot read {path}: {cause[:300]}")) from None


def whole_numbers(*values: object) -> None:
    if not all(type(value) is int and 0 <= value < 1 << 63 for value in values):
        raise Refusal("it is corrupt (a size or an offset is not a whole number)")


@dataclass(frozen=True)
class Region:
    """A run of bytes in a file, or in a member of an archive."""

    path: Path
    size: int
    open_at: Callable[[int], IO[bytes]]
    big_endian: bool = False
    compressed: bool = False  # so an offset is reached only by reading up to it


def region_of(path: Path, start: int, size: int, big_endian: bool = False) -> Region:
    whole_numbers(start, size)
    if (missing := start + size - path.stat().st_size) > 0:
        raise Refusal(f"it is truncated (at least {missing:,} bytes are missing)")

    def open_at(offset: int) -> IO[bytes]:
        file = path.open("rb")
        file.seek(start + offset)
        return file

    return Region(path, size, open_at, big_endian)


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

    def __post_init__(self) -> None:
        whole_numbers(self.offset, *self.shape, *self.strides or ())
        if len(self.shape) > 32:
            raise Refusal("a tensor has more than 32 dimensions")
        if self.elements and self.offset + self._span() * self.dtype.size > self.region.size:
            raise Refusal(f"it is corrupt (a tensor of shape {list(self.shape)} does not fit in its data)")
        if not self._row_major() and self._span() * self.dtype.size > self.region.path.stat().st_size * 4 + MAX_HELD:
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
        with reading(self.region.path), self.region.open_at(self.offset) as file:
            view = None
            if self.strides is not None and not self._row_major():
                steps = [step * self.dtype.size * (n > 1) for n, step in zip(self.shape, self.strides, strict=True)]
                view = np.lib.stride_tricks.as_strided(self._read(file, self._span()), self.shape, steps)
            for start in range(0, self.elements, CHUNK):
                count = min(CHUNK, self.elements - start)
                values = self.dtype.decode(
                    self._read(file, count) if view is None else view.flat[start : start + count]
                )
                values = values.conj() if self.conjugate else values
                yield -values if self.negative else values

    def _read(self, file: IO[bytes], count: int) -> Array:
        data = file.read(count * self.dtype.size)
        if len(data) < count * self.dtype.size:
            raise Refusal("it is truncated (a tensor's data ends early)")
        stored = np.dtype(self.dtype.stored)
        return np.frombuffer(data, stored.newbyteorder(">" if self.region.big_endian else "<")).astype(
            stored, copy=False
        )

    def _span(self) -> int:
        """The number of stored elements from the first that is used to the last."""
        if self.strides is None:
            return self.elements
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def _row_major(self) -> bool:
        return self.strides is None or all(
            self.shape[axis] == 1 or step == math.prod(self.shape[axis + 1 :]) for axis, step in enumerate(self.strides)
        )


@dataclass(frozen=True)
class Unread:
    """Something that may hold weights, and whose values cannot be had. It is reported, never dropped."""

    what: str
    remedy: str = ""  # given if only running the file's code would yield the values


Entry = Tensor | Unread


@dataclass
class Checkpoint:
    format: str
    entries: dict[str, Entry] = field(default_factory=dict)
    root: str = ""  # the key under which all the weights were found
    skipped: list[str] = field(default_factory=list)  # keys with tensors that are not weights

    def add(self, name: str, entry: Entry) -> None:
        if len(name) > MAX_NAME or len(self.entries) >= MAX_TENSORS:
            raise Refusal(f"it has over {MAX_TENSORS:,} tensors, or a name of over {MAX_NAME} characters")
        if name in self.entries:
            raise Refusal(f"two tensors are named `{name}`")
        self.entries[name] = entry
