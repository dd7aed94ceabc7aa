"""Read a piece of Python by its syntax tree, to quote a part of it."""

import ast
import contextlib
import functools
import itertools
import re
import warnings
from typing import Any

_NAME = "<gradwhy source>"
_QUIET = ("ignore", None, Warning, re.compile(_NAME), 0)
# What the next lines may hold: the body of a `with`, the function of a decorator, or the ends of open brackets.
_ENDINGS = (" pass", "def f(): pass", *("".join(e) for n in range(1, 5) for e in itertools.product(")]}", repeat=n)))


def compiled(text: str, flags: int) -> Any:
    """Python has warned of this text already. `catch_warnings` would make it repeat others that it gives only once."""
    filters: Any = warnings.filters
    filters.insert(0, _QUIET)
    try:
        return compile(text, _NAME, "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(_QUIET)


@functools.lru_cache(maxsize=256)
def parse(line: str) -> ast.AST:
    """The last statement or expression that begins on this line; `pass` if there is none."""
    trees = (compiled(f"{line.strip()}\n{ending}", ast.PyCF_ONLY_AST) for ending in ("", *_ENDINGS))
    last = next((tree.body[-1] for tree in trees if tree and tree.body), ast.Pass())
    return last.value if isinstance(last, ast.Expr) else last


def quote(line: str, node: ast.expr) -> str:
    """A node of `parse(line)`, as it was written."""
    return line.strip().encode()[node.col_offset : node.end_col_offset].decode() if node.end_lineno == 1 else ""


def name_of(node: ast.AST | None) -> str:
    """`c` from `c`, `a.b.c` or `a.b.c(x)`."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def calls(line: str) -> set[str]:
    return {name_of(node) for node in ast.walk(parse(line)) if isinstance(node, ast.Call)}


def target(line: str) -> str:
    """`a.b` from `a.b = x`."""
    match parse(line):
        case ast.Assign([node, *_]) | ast.AnnAssign(node) if not isinstance(node, ast.Tuple | ast.List):
            return quote(line, node)
    return ""


def owner(line: str) -> str:
    """`a.b` from `a.b.c`, `a.b.c(x)` or `a.b.c = x`."""
    match parse(line):
        case (ast.Attribute() as node) | ast.Call(ast.Attribute() as node) | ast.Assign([ast.Attribute() as node, *_]):
            # Not `node.value`, whose span leaves out the brackets around it.
            return quote(line, node).removesuffix(node.attr).rstrip(". ")
    return ""
