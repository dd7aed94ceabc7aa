"""Files that a command is asked to write: checked before the work begins, and never someone else's."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gradwhy.errors import InputError

BEHIND_SUFFIX = ".behind"  # of an empty file, which fits on a full disk, beside a run file whose last write failed


def _starts_like(pattern: bytes, path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(pattern, file.read(512), re.DOTALL) is not None


IS_OURS = {
    "json": partial(_starts_like, rb'\s*{\s*"schema":\s*\d+,\s*"(verdict|comparison)"'),
    "html": partial(_starts_like, rb'.*<meta name="generator" content="gradwhy"'),
    "markdown": partial(_starts_like, rb"<!-- gradwhy -->"),
    "sarif": partial(_starts_like, rb'.*"driver":\s*{\s*"name":\s*"gradwhy"'),
}


def check(path: Path, is_ours: Callable[[Path], bool], journal: bool = False) -> None:
    """Find out now, not after days of training, and without touching what is there: another run may be at it too."""
    try:
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if path.is_file():
            if path.stat().st_size and not is_ours(path):
                raise InputError(f"will not overwrite {path}: it is not a gradwhy file of that kind")
            if not os.access(path, os.W_OK):  # to open and close it would drop this process's locks on it
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        if journal or not path.exists():
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        with contextlib.suppress(OSError):
            os.truncate(path, 0)  # half a document could be mistaken for a whole one, or for someone else's file
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def refresh(path: Path, text: str) -> None:
    """For a page that a browser may be reading. What is no plain file, such as a pipe, waits for the end."""
    real = Path(os.path.realpath(path))
    new = real.with_name(f".{real.name}.{os.getpid()}")
    if real.is_file() or not real.exists():
        try:
            new.write_text(text, encoding="utf-8")
            if real.exists():
                shutil.copymode(real, new)
            new.replace(real)
        finally:
            new.unlink(missing_ok=True)


def check_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise InputError(f"cannot write in {path}: {error.strerror}") from None
