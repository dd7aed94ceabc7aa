"""What the user's loaded code does where no hook can see it. Unlike its text, this is there however it was run."""

import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType

from gradwhy.evidence import Site
from gradwhy.observe.source import names, sites, sources


def read_again(value: object, old: sites.CallStack, new: sites.CallStack) -> bool:
    """Whether one line put this value in a variable, which the same function reads next from a later line on."""
    reached = {id(code): offset for code, offset in new.stack}
    first = next((at for at in reversed(old.stack) if reached.get(id(at[0]), at[1]) != at[1]), None)
    if first is None:
        return False
    before, now = sites.resolve(first).line, sites.resolve((first[0], reached[id(first[0])])).line
    for name in {name.partition("[")[0] for name, held in names.variables() if held is value}:
        uses = [(_line(use), use.opname) for use in dis.get_instructions(first[0]) if name in _variables(use)]
        later = next((act for line, act in uses if line >= now), "")
        if later.startswith("LOAD") and any(line == before and act.startswith("STORE") for line, act in uses):
            return True
    return False


def sets_on_itself(kind: type, attribute: str) -> bool:
    """Whether a method of this class assigns the attribute of its own instance."""
    methods = (item for base in kind.__mro__ for item in vars(base).values() if type(item) is FunctionType)
    return any(
        store.opname == "STORE_ATTR" and store.argval == attribute and _variables(owner)[-1:] == code.co_varnames[:1]
        for code in (getattr(inspect.unwrap(method), "__code__", method.__code__) for method in methods)
        if attribute in code.co_names
        for owner, store in _pairs(code)
    )


def item_assignments(key: str) -> list[Site]:
    """Every `something[key] = ...` or `*= ...` in the user's files that have been seen to run."""
    files = sites.user_files()
    loaded = [frame.f_code for frame in sites.frames()] + [each.__code__ for each in names.instances_of(FunctionType)]
    found = {
        sites.resolve((code, store.offset)): files.index(code.co_filename)
        for code in sources.with_nested(outer for outer in loaded if outer.co_filename in files)
        for item, store in _pairs(code)
        if store.opname in ("STORE_SUBSCR", "COPY") and item.opname == "LOAD_CONST" and item.argval == key
    }
    return sorted(found, key=lambda site: (found[site], site.line))


def _pairs(code: CodeType) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    return itertools.pairwise(each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """Those that it loads or stores. One that loads a comprehension or a lambda stands for those in there."""
    value = instruction.argval
    if isinstance(value, CodeType):
        return (*value.co_names, *value.co_freevars)
    if instruction.opname.split("_")[1:2] not in (["FAST"], ["NAME"], ["GLOBAL"], ["DEREF"]):
        return ()
    return value if isinstance(value, tuple) else (value,)  # since Python 3.13, one instruction may have two
