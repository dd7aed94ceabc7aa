"""Look a line up in the source, to place an act that left no frame behind. Nothing is diagnosed from here."""

import ast
import functools
import itertools
import linecache
import sys
from collections import defaultdict
from types import CodeType

from gradwhy.evidence import Site
from gradwhy.observe.source import sources
from gradwhy.observe.source.sites import USER, CallStack, Position, cell_name, here, kind_of, resolve, shell, span
from gradwhy.text import syntax


@functools.lru_cache(maxsize=16)
def _nodes(source: sources.Source) -> list[ast.AST]:
    return list(ast.walk(source.tree)) if source.tree else []


def _site(file: str, node: ast.expr | ast.stmt, function: str) -> Site:
    columns = node.col_offset, node.end_col_offset
    return span(sources.of_file(file), file, function, (node.lineno, node.end_lineno or node.lineno), columns)


def operands(position: Position) -> list[tuple[ast.expr, Site]]:
    """Both sides of the `a + b` or `a += b` that was running there; none if that was a call."""
    code, offset = position
    resolve(position)  # settles which version of an edited file is meant
    place = next(itertools.islice(code.co_positions(), offset // 2, None))
    match _by_span(sources.of_file(code.co_filename)).get(place):
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
            return [(side, _site(code.co_filename, side, code.co_qualname)) for side in (left, right)]
    return []


@functools.lru_cache(maxsize=16)
def _by_span(source: sources.Source) -> dict[tuple[int | None, ...], ast.AST]:
    sums = (node for node in _nodes(source) if isinstance(node, ast.BinOp | ast.AugAssign))
    return {(node.lineno, node.end_lineno, node.col_offset, node.end_col_offset): node for node in sums}


def decorator_site(code: CodeType, *words: str) -> Site | None:
    """The decorator of this function that holds one of the words, or else its first."""
    for node in _nodes(sources.of_file(code.co_filename)):
        if isinstance(node, ast.FunctionDef) and node.decorator_list:
            decorators = node.decorator_list
            if decorators[0].lineno == code.co_firstlineno:
                named = (item for item in decorators if any(word in ast.unparse(item) for word in words))
                return _site(code.co_filename, next(named, decorators[0]), code.co_qualname)
    return None


def filling_site(name: str, function: CodeType | None = None) -> Site | None:
    """The last statement that assigns to a variable or attribute of this name, or appends to it.

    It is looked for in one function, or else in what has run so far of the running files, and in a notebook's cells.
    """
    if function is not None:
        last = max(line for *_, line in function.co_lines() if line)
        spans = {function.co_filename: range(function.co_firstlineno, last + 1)}
    else:
        spans = {}
        for position in here().stack:  # the innermost frame of a file says how far it has come
            spans.setdefault(position[0].co_filename, range(resolve(position).line + 1))
        cells = [file for file in reversed(list(linecache.cache)) if cell_name(file)] if shell() else []
        spans |= {file: range(sys.maxsize) for file in cells if file not in spans}
    for file, lines in spans.items():
        found = [node for node in _fillings(sources.of_file(file)).get(name, ()) if node.lineno in lines]
        if found:
            return _site(file, max(found, key=lambda node: node.lineno), function.co_qualname if function else "")
    return None


def variable(name: str | None) -> CallStack:
    """The line that fills what `names.find` calls, say, `self.nets[0]`."""
    return CallStack([], found=filling_site(name.partition("[")[0].rpartition(".")[2]) if name else None)


def attribute(kind: type, built: CallStack, name: str) -> CallStack:
    """Where the constructor of a class of the user's assigns it, or else where the object was built."""
    code = getattr(kind.__init__, "__code__", None)  # type: ignore[misc]
    is_users = isinstance(code, CodeType) and kind_of(code.co_filename) == USER
    return CallStack([], found=(filling_site(name.partition("[")[0], code) if is_users else None) or built.found)


@functools.lru_cache(maxsize=256)
def _fillings(source: sources.Source) -> dict[str, list[ast.Assign | ast.Call]]:
    found: defaultdict[str, list[ast.Assign | ast.Call]] = defaultdict(list)
    for node in _nodes(source):
        match node:
            case ast.Assign([ast.Tuple(targets), *_]):
                for target in targets:
                    found[_last_name(target)].append(node)
            case ast.Assign([target, *_]) | ast.Call(ast.Attribute(target, "append" | "extend")):
                found[_last_name(target)].append(node)
    return found


def _last_name(node: ast.expr) -> str:
    return _last_name(node.value) if isinstance(node, ast.Subscript) else syntax.name_of(node)
