"""Files that a command is asked to write: checked before the work begins, and never someone else's."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from gradwhy.errors import InputError

BEHIND_SUFFIX = ".behind"  # of an empty file, which fits on a full disk, beside a run file whose last write failed


def starts_like(pattern: bytes) -> Callable[[Path], bool]:
    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(512), re.DOTALL) is not None

    return is_ours


is_our_json = starts_like(rb'\s*{\s*"schema":\s*\d+,\s*"(verdict|comparison)"')
is_our_html = starts_like(rb'.*<meta name="generator" content="gradwhy"')


def check(path: Path, is_ours: Callable[[Path], bool], journal: bool = False) -> None:
    """Find out now, not after days of training, and without touching what is there: another run may be at it too."""
    try:
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if path.is_file():
            if path.stat().st_size and not is_ours(path):
                raise InputError(f"will not overwrite {path}: it is not a gradwhy file of that kind")
            path.open("a").close()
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


def check_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise InputError(f"cannot write in {path}: {error.strerror}") from None
