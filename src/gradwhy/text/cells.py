"""How a cell of a notebook file is named where a file's name is expected."""

import re

SUFFIX = ".ipynb"


def name(notebook: str, number: int) -> str:
    """Cells are counted from 1, those with text included."""
    return f"{notebook}:cell {number}"


def split(file: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(?s)(.*\.ipynb):cell (\d{1,9})", file)
    return (found[1], int(found[2])) if found else (file, None)
