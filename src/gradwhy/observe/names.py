"""The names that the user's own variables give to objects."""

import ast
import gc
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from itertools import compress, islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

from gradwhy.evidence import Site
from gradwhy.observe import lookup, sites

MAX_ITEMS = 256
_ASSIGNMENT = re.compile(r"\s*([\w.\[\]'\"]+)\s*(?::[^=]+)?=(?!=)")


def find(wanted: set[int]) -> dict[int, str]:
    """Names by object id. Outer frames win: the script says `generator` where its helper says `model`."""
    found: dict[int, str] = {}
    for name, value in variables():
        if id(value) in wanted:
            found.setdefault(id(value), name)
    return found


def assigned_name(site: Site | None) -> str | None:
    match = _ASSIGNMENT.match(site.source, site.source.rfind(";", 0, site.column) + 1) if site else None
    return match[1] if match else None


def value_name(site: Site) -> str:
    """The variable that an expression is assigned to, or else its text."""
    whole_value = site.source[: site.column].rstrip().endswith("=") and not site.source[site.end_column :].strip()
    return (assigned_name(site) if whole_value else None) or site.text


def read_again(old: sites.Where, new: sites.Where) -> bool:
    """Whether the variable that one line assigned is read from a later line of the same function on."""
    for first, second in zip(reversed(old.stack), reversed(new.stack), strict=False):
        if first != second:
            before, now = sites.resolve(first), sites.resolve(second)
            name = assigned_name(before)
            uses = [node for node in lookup.syntax(now.file) if isinstance(node, ast.Name) and node.id == name]
            later = min((node for node in uses if node.lineno >= now.line), key=lambda node: node.lineno, default=None)
            return first[0] is second[0] and later is not None and isinstance(later.ctx, ast.Load)
    return False


def variables() -> Iterator[tuple[str, object]]:
    """Every variable of the user's frames, then what is one attribute or one item below it."""
    stack = [frame for frame in sites.frames() if sites.kind_of(frame.f_code.co_filename) == sites.USER]
    scopes = [_locals(frame) for frame in reversed(stack)]
    scopes += {id(frame.f_globals): dict(frame.f_globals) for frame in stack}.values()
    if not stack:  # at exit
        scopes.append(dict(vars(sys.modules["__main__"])))
    for scope in scopes:
        named = [(name, value) for name, value in scope.items() if name.isidentifier() and name.strip("_")]
        # A notebook keeps every result under `_7` and `Out`.
        named = [(name, value) for name, value in named if not re.fullmatch(r"__.*|_\d+|_oh|Out", name)]
        yield from named
        for name, value in named:
            yield from items(name, value)
            for attribute, inner in _attributes(value):
                yield f"{name}.{attribute}", inner
                yield from items(f"{name}.{attribute}", inner)


def holder_of(value: object, excluded: Callable[[str], bool]) -> str | None:
    """The name of a list or dict of the user's that holds this very object."""
    for name, candidate in variables():
        if candidate is value and name.endswith("]") and not excluded(name):
            return name.partition("[")[0].rpartition(".")[2]
    return None


def items(name: str, value: object) -> list[tuple[str, object]]:
    # `type`, and the base classes' own methods: `isinstance` and overrides would run the user's code.
    kind = type(value)
    if issubclass(kind, dict):
        pairs = islice(dict.items(value), MAX_ITEMS)  # type: ignore[arg-type,var-annotated]
        return [(f"{name}[{key!r}]", item) for key, item in pairs if type(key) in (str, int)]
    if kind is list or kind is tuple:
        return [(f"{name}[{index}]", item) for index, item in enumerate(value[:MAX_ITEMS])]  # type: ignore[index]
    return []


def _attributes(value: object) -> list[tuple[str, object]]:
    if issubclass(type(value), ModuleType | FunctionType | type):
        return []
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    return [(name, item) for name, item in list(attributes.items()) if type(name) is str and name[:1] != "_"]


def _locals(frame: FrameType) -> dict[str, object]:
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    # Before 3.13, reading f_locals refills the dict that `locals()` returns, and that dict keeps tensors alive.
    if {"locals", "vars"} & set(code.co_names) and "@py_builtins" not in code.co_names:  # pytest's asserts keep none
        return {}
    shared = frame.f_locals
    copy = dict(shared)
    if frame.f_trace is None:  # a debugger writes the dict back into the variables
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            shared.pop(name, None)
    return copy


def instances_of(*bases: type) -> list[Any]:
    """All that are alive, whether or not a variable names them."""
    kinds, waiting = set(), list(bases)
    while waiting:
        if (kind := waiting.pop()) not in kinds:
            kinds.add(kind)
            waiting += type.__subclasses__(kind)
    alive = gc.get_objects()
    return list(compress(alive, map(kinds.__contains__, map(type, alive))))
