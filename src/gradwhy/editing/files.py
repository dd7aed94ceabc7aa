"""A source file, the places of its nodes, and the file that results when parts of it are replaced."""

import ast
import functools
import io
import itertools
import re
import tokenize
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from gradwhy.evidence import Site
from gradwhy.text import syntax

_LINE_END = re.compile(r"\r\n|\r|\n")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class File:
    """Raises SyntaxError or ValueError if the bytes are no Python. Offsets count the characters of `text`."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path, self.data = path, data
        self.encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        self.text = data.decode(self.encoding)
        self.lines: list[str] = _LINE.findall(self.text)
        self.starts = [0, *itertools.accumulate(map(len, self.lines))]
        self.newline = first[0] if (first := _LINE_END.search(self.text)) else "\n"
        self.tree: ast.Module = syntax.compiled(_LINE_END.sub("\n", self._as_python()), ast.PyCF_ONLY_AST)
        if self.tree is None:
            raise SyntaxError(path)
        vars(self.tree).update(file=self, parent=None)
        for node in ast.walk(self.tree):
            for child in children(node):
                vars(child).update(file=self, parent=node)

    def _as_python(self) -> str:
        return self.text

    def _with(self, data: bytes) -> Self:
        return type(self)(self.path, data)

    @property
    def stored(self) -> bytes:
        return self.data

    def line_of(self, site: Site) -> int:
        return site.line

    def line_name(self, line: int) -> str:
        return f"line {line}"

    @functools.cached_property
    def comments(self) -> list[tuple[int, str]]:
        """Each with its offset."""
        tokens = tokenize.generate_tokens(io.StringIO(self._as_python(), newline=None).readline)
        found = (token for token in tokens if token.type == tokenize.COMMENT)
        return [(self.starts[token.start[0] - 1] + token.start[1], token.string) for token in found]

    def offset(self, line: int, byte_count: int) -> int:
        """Python counts columns in UTF-8 bytes."""
        return self.starts[line - 1] + len(self.lines[line - 1].encode()[:byte_count].decode())

    def at(self, site: Site) -> ast.AST | None:
        """The expression or statement that ran there. None if the line is no longer what it was."""
        number = self.line_of(site)
        line = "".join(self.lines[number - 1 : number]).rstrip("\r\n")
        is_same = all(seen in (now, "*") for seen, now in itertools.zip_longest(site.source, line))  # or masked
        if not (line and is_same):
            return None
        start, end = (self.starts[number - 1] + column for column in (site.column, site.end_column))
        nodes = [node for node in walk(self.tree) if isinstance(node, ast.expr | ast.stmt)]
        nodes = [node for node in nodes if node.lineno <= number <= (node.end_lineno or 0)]
        nodes = [node for node in nodes if span(node)[0] <= start < span(node)[1]]
        whole = [node for node in nodes if span(node)[1] >= end]
        exact = [node for node in nodes if span(node)[0] == start]  # a `with` may end before its line's comment does
        return exact[0] if exact and exact[0] not in whole else whole[-1] if whole else None

    def spliced(self, splices: Iterable["Splice"]) -> Self:
        """The bytes between them are copied, and never decoded and encoded again."""
        parts, done = [], 0
        for splice in sorted(splices, key=lambda splice: (splice.start, splice.end)):
            start, end = (len(self.text[:offset].encode(self.encoding)) for offset in (splice.start, splice.end))
            if start < done:
                raise ValueError("two edits overlap")
            text = re.sub(r"(?<!\r)\n", self.newline, splice.text)
            parts += [self.data[done:start], text.encode(self.encoding.removesuffix("-sig"))]
            done = end
        return self._with(b"".join([*parts, self.data[done:]]))


class Splice(NamedTuple):
    file: File
    start: int
    end: int
    text: str


def children(node: ast.AST) -> list[ast.AST]:
    """Not those of an f-string, whose places are wrong before Python 3.12; nor operators, which all trees share."""
    shared = ast.expr_context | ast.operator | ast.unaryop | ast.boolop | ast.cmpop
    found = [] if isinstance(node, ast.JoinedStr) else ast.iter_child_nodes(node)
    return [child for child in found if not isinstance(child, shared)]


def walk(node: ast.AST) -> Iterator[ast.AST]:
    """Each node before those inside it."""
    waiting = [node]
    while waiting:
        yield (current := waiting.pop())
        waiting += reversed(children(current))


def file_of(node: ast.AST) -> File:
    file: File = vars(node)["file"]
    return file


def parent(node: ast.AST) -> ast.AST | None:
    found: ast.AST | None = vars(node)["parent"]
    return found


def span(node: ast.AST) -> tuple[int, int]:
    place, file = vars(node), file_of(node)
    return file.offset(place["lineno"], place["col_offset"]), file.offset(place["end_lineno"], place["end_col_offset"])


def line_name(node: ast.AST) -> str:
    return file_of(node).line_name(vars(node)["lineno"])


def text(node: ast.AST) -> str:
    """As it was written, without the brackets around it."""
    return file_of(node).text[slice(*span(node))]
