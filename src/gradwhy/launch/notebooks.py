"""The code in a notebook file."""

import warnings
from collections.abc import Callable
from pathlib import Path

import nbformat

from gradwhy.errors import InputError


def code_cells(path: Path, read: Callable[[Path], bytes] = Path.read_bytes) -> dict[int, str]:
    """By their numbers, which count the cells with text too."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about cells without an id, and the like
            notebook = nbformat.reads(read(path).decode("utf-8-sig"), 4)  # type: ignore[no-untyped-call]
        language = notebook.metadata.get("kernelspec", {}).get("language", "python")
        found = {number: cell.source for number, cell in enumerate(notebook.cells, 1) if cell.cell_type == "code"}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except Exception:  # nbformat raises all sorts, and quotes the file in them
        raise InputError(f"{path} is not a notebook, or is damaged") from None
    if str(language).lower() != "python":
        raise InputError(f"{path} is not a Python notebook")
    return found
