"""The one place where source text enters: only the text that is running, and only with its credentials masked."""

import ast
import contextlib
import dis
import functools
import linecache
import os
import re
import time
import tokenize
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from gradwhy.observe.walk import reachable
from gradwhy.text import masking, syntax

_QUOTED = re.compile(r"(?s)[A-Za-z]{0,2}('''|\"\"\"|'|\")(.*?)(?:\1|['\"])")
_LOADS = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_VALUED = ("LOAD_CONST", "LOAD_SMALL_INT", "BINARY_OP", "COMPARE_OP")
_BEGAN = time.time()


@dataclass(eq=False)
class Source:
    """A file's text at one moment."""

    lines: list[str]
    changed: float = 0.0

    @functools.cached_property
    def tree(self) -> ast.AST | None:
        tree: ast.AST | None = syntax.compiled("".join(self.lines), ast.PyCF_ONLY_AST)
        return tree

    @functools.cached_property
    def _functions(self) -> list[CodeType]:
        return with_nested([syntax.compiled("".join(self.lines), 0)])

    @functools.cached_property
    def _literals(self) -> list[ast.expr]:
        return list(masking.named_literals(self.tree)) if self.tree else []

    def characters(self, line: int, byte_count: int) -> int:
        """Python counts columns in UTF-8 bytes."""
        return len("".join(self.lines[line - 1 : line]).encode()[:byte_count].decode(errors="ignore"))

    def quote(self, first: int, last: int) -> list[str]:
        """One for each of these lines, even if there is no such line."""
        text = "".join(self.lines[first - 1 : last])
        spans = list(masking.in_text(text))
        if "'" in text or '"' in text:
            spans += self._named(first, last)
        lines = masking.covered(text, spans).split("\n")
        return [*lines, *[""] * (last - first + 1 - len(lines))][: last - first + 1]

    def _named(self, first: int, last: int) -> Iterator[masking.Span]:
        for node in self._literals:
            end_line = node.end_lineno or node.lineno
            if node.lineno <= last and end_line >= first:
                text = "".join(self.lines[node.lineno - 1 : end_line])
                start = self.characters(node.lineno, node.col_offset)
                end = len(text) - len(self.lines[end_line - 1]) + self.characters(end_line, node.end_col_offset or 0)
                if inside := _QUOTED.fullmatch(text, start, end):
                    start, end = inside.span(2)
                shift = self._length(first, node.lineno) - self._length(node.lineno, first)
                yield max(start + shift, 0), max(end + shift, 0)

    def _length(self, first: int, beyond: int) -> int:
        return sum(map(len, self.lines[first - 1 : beyond - 1]))

    def shift_of(self, code: CodeType, first: int, last: int) -> int | None:
        """By how many lines these lines of running code have moved in this text. None if they are not in it."""
        namesakes = [other for other in self._functions if other.co_qualname == code.co_qualname]
        for other in sorted(namesakes, key=lambda other: abs(other.co_firstlineno - code.co_firstlineno)):
            if other == code and other.co_linetable == code.co_linetable:
                return 0
            for shift in {0, other.co_firstlineno - code.co_firstlineno}:
                if _agree(code, other, first, last, shift):
                    return shift
        # A compiler may have cut the function into pieces with other names.
        others = [] if namesakes else self._functions
        around = (other for other in others if any(line == first for *_, line in other.co_lines()))
        return 0 if any(_agree(code, other, first, last, 0) for other in around) else None


def with_nested(codes: Iterable[CodeType]) -> list[CodeType]:
    return reachable(codes, lambda code: (item for item in code.co_consts if isinstance(item, CodeType)))


@functools.lru_cache(maxsize=32)
def _instructions(code: CodeType, _: bytes) -> dict[int | None, list[dis.Instruction]]:
    by_line = defaultdict(list)
    for instruction in dis.get_instructions(code):
        if (at := instruction.positions) and at.end_col_offset:
            by_line[at.lineno].append(instruction)
    return by_line


def _acts(code: CodeType, first: int, last: int) -> dict[tuple[Any, ...], list[dis.Instruction]]:
    """By their place, counted from the first line."""
    found = defaultdict(list)
    for line in range(first, last + 1):
        for instruction in _instructions(code, code.co_linetable).get(line, ()):
            at: Any = instruction.positions
            if at.end_lineno <= last:
                found[line - first, at.end_lineno - first, at.col_offset, at.end_col_offset].append(instruction)
    return found


def _agree(running: CodeType, written: CodeType, first: int, last: int, shift: int) -> bool:
    """Not equality: pytest, torch.compile and type checkers add instructions of their own to the code that runs."""
    ran, read = _acts(running, first, last), _acts(written, first + shift, last + shift)
    if not ran:  # there is nothing to go by but the line
        return not shift and any(line == first for *_, line in written.co_lines())
    names = {*running.co_names, *running.co_varnames, *running.co_cellvars, *running.co_freevars}
    for place, instructions in read.items():
        for instruction in instructions:
            value = instruction.argval
            if instruction.opcode in _LOADS and isinstance(value, str) and value not in names:
                return False
            if instruction.opname in _VALUED or instruction.opcode in _LOADS:
                rivals = [other.argval for other in ran.get(place, ()) if other.opname == instruction.opname]
                if rivals and value not in rivals and not isinstance(value, CodeType):
                    return False
    return ran.keys() <= read.keys()


NOTHING = Source([])
_versions: dict[str, dict[object, Source]] = {}
_running: dict[str, Source] = {}  # the version in which code was last found where it ran


def versions(file: str) -> list[Source]:
    """Every text that the file was seen to have, the latest last."""
    known = _versions.setdefault(file, {})
    entry: Any = linecache.cache.get(file, ())
    if len(entry) < 4 or entry[1] is not None:  # or else it is a notebook's cell
        with contextlib.suppress(OSError, ValueError, SyntaxError):
            status = os.stat(file)
            stamp = status.st_mtime_ns, status.st_ctime_ns, status.st_size
            if stamp not in known and os.path.isfile(file):
                with tokenize.open(file) as text:
                    known[stamp] = Source(text.readlines(), max(status.st_mtime, status.st_ctime))
    else:
        lines = tuple(entry[2])
        known[lines] = known.pop(lines, Source(entry[2]))
    return list(known.values())


def of_file(file: str) -> Source:
    """For looking a line up, when no running code says which version is meant."""
    return _running.get(file) or next(iter(versions(file)), NOTHING)


def of_code(code: CodeType, first: int, last: int, is_library: bool) -> tuple[Source, int]:
    """The text that these lines were compiled from, if it can be had, and how far they have moved in it."""
    file = code.co_filename
    known = versions(file)
    if known and (not known[-1].changed or (is_library and known[-1].changed < _BEGAN)):
        _running[file] = known[-1]
        return known[-1], 0  # a library's files are long, and seldom edited
    for source in known:
        if (shift := source.shift_of(code, first, last)) is not None:
            _running[file] = NOTHING if shift else source
            return source, shift
    _running[file] = NOTHING
    return NOTHING, 0
