"""File names as a reader wants them."""

import os
from pathlib import Path


def short(file: str) -> str:
    """Relative to the working folder if it is below it."""
    try:
        return str(Path(os.path.normpath(file)).relative_to(Path.cwd()))
    except (ValueError, OSError):
        return file


def shorter(file: str) -> str:
    """As `short`, with a library's file named from its package on."""
    return short(file).rpartition(f"-packages{os.sep}")[2]
