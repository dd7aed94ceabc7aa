"""Look a line up in the source, to place an act that left no frame behind. Nothing is diagnosed from here."""

import ast
import functools
import itertools
import linecache
import sys
from types import CodeType

from gradwhy.evidence import Site
from gradwhy.observe.sites import USER, Position, cell_name, here, kind_of, resolve, shell, span, user_files


@functools.lru_cache(maxsize=16)
def syntax(file: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError, Warning):
        return []


def node_site(file: str, node: ast.expr | ast.stmt, function: str = "") -> Site:
    return span(file, function, node.lineno, node.end_lineno or node.lineno, node.col_offset, node.end_col_offset)


def expression_at(position: Position) -> ast.AST | None:
    code, offset = position
    return _by_span(code.co_filename).get(next(itertools.islice(code.co_positions(), offset // 2, None)))


@functools.lru_cache(maxsize=16)
def _by_span(file: str) -> dict[tuple[int | None, ...], ast.AST]:
    sums = (node for node in syntax(file) if isinstance(node, ast.BinOp | ast.AugAssign))
    return {(node.lineno, node.end_lineno, node.col_offset, node.end_col_offset): node for node in sums}


def decorator_site(code: CodeType, *words: str) -> Site | None:
    """The decorator of this function that holds one of the words, or else its first."""
    for node in syntax(code.co_filename):
        if isinstance(node, ast.FunctionDef) and node.decorator_list:
            decorators = node.decorator_list
            if decorators[0].lineno == code.co_firstlineno:
                named = (item for item in decorators if any(word in ast.unparse(item) for word in words))
                return node_site(code.co_filename, next(named, decorators[0]), code.co_qualname)
    return None


def item_assignments(key: str) -> list[Site]:
    """Every `something[key] = ...` in the user's files that have been seen to run."""
    return [
        node_site(file, node)
        for file in user_files()
        for node in syntax(file)
        if isinstance(node, ast.Subscript)
        and isinstance(node.ctx, ast.Store)
        and isinstance(node.slice, ast.Constant)
        and node.slice.value == key
    ]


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
        found = [node for node in _fillings(file).get(name, ()) if node.lineno in lines]
        if found:
            return node_site(file, max(found, key=lambda node: node.lineno), function.co_qualname if function else "")
    return None


def variable_site(name: str | None) -> Site | None:
    """Of what `names.find` calls, say, `self.nets[0]`."""
    return filling_site(name.partition("[")[0].rpartition(".")[2]) if name else None


def attribute_site(kind: type, attribute: str) -> Site | None:
    """Where the constructor of a class of the user's assigns it."""
    code = getattr(kind.__init__, "__code__", None)  # type: ignore[misc]
    is_users = isinstance(code, CodeType) and kind_of(code.co_filename) == USER
    return filling_site(attribute.partition("[")[0], code) if is_users else None


@functools.lru_cache(maxsize=256)
def _fillings(file: str) -> dict[str, list[ast.Assign | ast.Call]]:
    found: dict[str, list[ast.Assign | ast.Call]] = {}
    for node in syntax(file):
        if isinstance(node, ast.Assign):
            first = node.targets[0]
            for target in first.elts if isinstance(first, ast.Tuple) else [first]:
                found.setdefault(_last_name(target), []).append(node)
        elif isinstance(node, ast.Call) and _is_append(node.func):
            found.setdefault(_last_name(node.func), []).append(node)
    return found


def _is_append(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and node.attr in ("append", "extend")


def _last_name(node: ast.expr) -> str:
    while isinstance(node, ast.Subscript | ast.Attribute) and (isinstance(node, ast.Subscript) or _is_append(node)):
        node = node.value
    return getattr(node, "id", "") or getattr(node, "attr", "")
