"""The names that the user's own variables give to objects."""

import gc
import inspect
import re
import sys
from collections.abc import Iterator
from itertools import compress, islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

from gradwhy.evidence import Site
from gradwhy.observe.source import sites
from gradwhy.observe.walk import reachable
from gradwhy.text import masking, syntax

MAX_ITEMS = 256
_HIDDEN = re.compile(r"__.*|_\d*|_oh|Out")  # a notebook keeps every result under `_7` and `Out`


def find(wanted: set[int]) -> dict[int, str]:
    """Names by object id. Outer frames win: the script says `generator` where its helper says `model`."""
    found: dict[int, str] = {}
    for name, value in variables():
        if id(value) in wanted:
            found.setdefault(id(value), name)
            if len(found) == len(wanted):
                break
    return found


def assigned_name(site: Site | None) -> str | None:
    return (syntax.target(site.source[: site.end_column]) or None) if site else None


def value_name(site: Site) -> str:
    """The variable that an expression is assigned to, or else its text."""
    whole_value = site.source[: site.column].rstrip().endswith("=") and not site.source[site.end_column :].strip()
    return (assigned_name(site) if whole_value else None) or site.text


def variables() -> Iterator[tuple[str, object]]:
    """Every variable of the user's frames, then what is one attribute or one item below it."""
    stack = [frame for frame in sites.frames() if sites.kind_of(frame.f_code.co_filename) == sites.USER]
    scopes = [_locals(frame) for frame in reversed(stack)]
    scopes += {id(frame.f_globals): dict(frame.f_globals) for frame in stack}.values()
    if not stack:  # at exit
        scopes.append(dict(vars(sys.modules["__main__"])))
    for scope in scopes:
        named = [pair for pair in scope.items() if pair[0].isidentifier() and not _HIDDEN.fullmatch(pair[0])]
        yield from named
        for name, value in named:
            yield from items(name, value)
            for attribute, inner in _attributes(value):
                yield f"{name}.{attribute}", inner
                yield from items(f"{name}.{attribute}", inner)


def holder_of(value: object) -> str | None:
    """The name of a list or dict of the user's that holds this very object, other than an optimizer's."""
    held = (name for name, item in variables() if item is value and name.endswith("]") and "param_groups" not in name)
    return next((name.partition("[")[0].rpartition(".")[2] for name in held), None)


def items(name: str, value: object) -> list[tuple[str, object]]:
    # `type`, and the base classes' own methods: `isinstance` and overrides would run the user's code.
    kind = type(value)
    if issubclass(kind, dict):
        # Listed in one go, for another thread may be filling it.
        pairs = list(islice(dict.items(value), MAX_ITEMS))  # type: ignore[arg-type,var-annotated]
        return [(f"{name}[{masking.text(repr(key))}]", item) for key, item in pairs if type(key) in (str, int)]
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
    if code.co_name == "<module>":  # since 3.12, its locals are those of a comprehension that is running in it
        return {**frame.f_globals, **frame.f_locals}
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
    kinds = set(reachable(bases, type.__subclasses__))
    alive = gc.get_objects()
    return list(compress(alive, map(kinds.__contains__, map(type, alive))))
