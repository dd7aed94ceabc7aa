"""File names as a reader wants them."""

import os
from pathlib import Path

from gradwhy.evidence import Site


def short(file: str) -> str:
    """Relative to the working folder if it is below it."""
    try:
        return str(Path(os.path.normpath(file)).relative_to(Path.cwd()))
    except (ValueError, OSError):
        return file


def shorter(file: str) -> str:
    """As `short`, with a library's file named from its package on."""
    return short(file).rpartition(f"-packages{os.sep}")[2]


def line(site: Site | None) -> str:
    return f"{shorter(site.file)}:{site.line}" if site else "an unknown line"
