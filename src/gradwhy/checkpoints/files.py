"""Runs of bytes in files that may be damaged, and the error that says why one cannot be read."""

import contextlib
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import IO

from gradwhy.errors import InputError
from gradwhy.text.words import printable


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

    path: Path | None  # None if they are in memory
    size: int
    open_at: Callable[[int], IO[bytes]]
    big_endian: bool = False
    compressed: bool = False  # so an offset is reached only by reading up to it


def regular(path: Path) -> Path:
    with reading(path):
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise Refusal("it is not a regular file")
    return path


def file_within(folder: Path, name: str) -> Path:
    # Judged by its text, with either kind of slash. Links are followed: the Hugging Face cache is made of them.
    if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
        raise Refusal(f"the shard `{name}` is outside the index's folder")
    return regular(folder / name)


def region_of(path: Path, start: int, size: int) -> Region:
    whole_numbers(start, size)
    if (missing := start + size - path.stat().st_size) > 0:
        raise Refusal(f"it is truncated (at least {missing:,} bytes are missing)")

    def open_at(offset: int) -> IO[bytes]:
        file = path.open("rb")
        file.seek(start + offset)
        return file

    return Region(path, size, open_at)
