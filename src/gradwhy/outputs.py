"""Files that a command is asked to write: checked before the work begins, and never someone else's."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from gradwhy.errors import InputError


def starts_like(pattern: bytes) -> Callable[[Path], bool]:
    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(512), re.DOTALL) is not None

    return is_ours


is_our_json = starts_like(rb'\s*{\s*"schema":\s*\d+,\s*"(verdict|comparison)"')
is_our_html = starts_like(rb'.*<meta name="generator" content="gradwhy"')


def check(path: Path, is_ours: Callable[[Path], bool]) -> None:
    """Find out now, not after days of training, and without touching what is there."""
    try:
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if path.is_file() and path.stat().st_size and not is_ours(path):
            raise InputError(f"will not overwrite {path}: it is not a gradwhy file of that kind")
        if not path.exists():
            path.touch()
            path.resolve().unlink()
        elif path.is_file():
            path.open("a").close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def check_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise InputError(f"cannot write in {path}: {error.strerror}") from None
