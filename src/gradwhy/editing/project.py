"""The user's files, with the edits that have been made so far. Nothing here writes."""

import ast
import bisect
import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from gradwhy.editing import statements, tree
from gradwhy.editing.files import File, Splice
from gradwhy.editing.notebook import Notebook
from gradwhy.evidence import Site
from gradwhy.text import cells

MAX_BYTES = 2_000_000  # a longer file is generated
_IMPORTED_ON_DEMAND = ("torch", "copy", "functools", "itertools")


class Project:
    """`originals` holds each file as it was first read."""

    def __init__(self) -> None:
        self.originals: dict[str, File] = {}
        self.edited: Mapping[str, File] = {}

    def file(self, name: str) -> File | None:
        """None for a library's, and for one that cannot be read."""
        path = os.path.realpath(cells.split(name)[0])
        if path not in self.originals and _is_users(Path(path)):
            with contextlib.suppress(OSError, SyntaxError, ValueError, LookupError):
                if cells.split(name)[1]:
                    self.originals[path] = Notebook(path, Path(path).read_bytes())
                elif os.path.isfile(path) and os.path.getsize(path) <= MAX_BYTES:
                    self.originals[path] = File(path, Path(path).read_bytes())
        return self.edited.get(path) or self.originals.get(path)

    def at(self, site: Site | None) -> ast.AST | None:
        file = self.file(site.file) if site else None
        return file.at(site) if file and site else None

    def with_splices(self, splices: Iterable[Splice]) -> "Project":
        """Raises SyntaxError or ValueError if they make no Python."""
        by_file: dict[File, list[Splice]] = {}
        for splice in splices:
            by_file.setdefault(splice.file, []).append(splice)
        changed = {
            file.path: _with_imports(file, file.spliced([*_rescued(file, own), *own])) for file, own in by_file.items()
        }
        new = Project()
        new.originals, new.edited = self.originals, {**self.edited, **changed}
        return new

    @property
    def sources(self) -> dict[str, bytes]:
        """Of the files that differ."""
        return {path: file.stored for path, file in self.edited.items() if file.data != self.originals[path].data}


def _is_users(path: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return not (is_installed or path.is_relative_to(Path(os.__file__).resolve().parent))


def _rescued(file: File, splices: list[Splice]) -> Iterator[Splice]:
    """A comment from within code that is replaced goes on a line above it."""
    for start, comment in file.comments:
        splice = next((each for each in splices if each.start <= start < each.end), None)
        if splice and not any(comment in each.text for each in splices):
            line = bisect.bisect(file.starts, splice.start) - 1
            indentation = file.lines[line].removesuffix(file.lines[line].lstrip(" \t"))
            yield Splice(file, file.starts[line], file.starts[line], f"{indentation}{comment}\n")


def _with_imports(old: File, new: File) -> File:
    """Those of the standard library go first, in their alphabetical place, and torch goes last."""
    for module in _IMPORTED_ON_DEMAND:
        imports = [each for each in new.tree.body if isinstance(each, ast.Import | ast.ImportFrom)]
        bound = {(alias.asname or alias.name).partition(".")[0] for alias in tree.find(new.tree, ast.alias)}
        if module not in tree.reads(new.tree) - tree.reads(old.tree) - bound:
            continue
        if not imports:
            first = new.tree.body[ast.get_docstring(new.tree) is not None]
            new = new.spliced([statements.before(first, f"import {module}")])
        elif following := next((each for each in imports if _follows(each, module)), None):
            new = new.spliced([statements.before(following, f"import {module}")])
        else:
            new = new.spliced([statements.after(imports[-1], f"import {module}")])
    return new


def _follows(other: ast.Import | ast.ImportFrom, module: str) -> bool:
    name = (other.module or "") if isinstance(other, ast.ImportFrom) else other.names[0].name
    top, standard = name.partition(".")[0], sys.stdlib_module_names
    place = top not in standard, isinstance(other, ast.ImportFrom), name
    return top != "__future__" and (top == module or place > (module not in standard, False, module))
