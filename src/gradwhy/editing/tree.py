"""Questions about a syntax tree: what is around a node, what comes before it, and what the user calls things."""

import ast
import itertools
from collections.abc import Iterator
from typing import TypeVar

from gradwhy.editing.files import file_of, parent, span, text, walk
from gradwhy.text.syntax import name_of

N = TypeVar("N", bound=ast.AST)
Scope = ast.FunctionDef | ast.Module
Loop = ast.For | ast.While


def ancestors(node: ast.AST) -> Iterator[ast.AST]:
    """Itself first."""
    current: ast.AST | None = node
    while current is not None:
        yield current
        current = parent(current)


def around(node: ast.AST, kind: type[N]) -> N | None:
    return next((each for each in ancestors(node) if isinstance(each, kind)), None)


def statement(node: ast.AST) -> ast.stmt:
    return next(each for each in ancestors(node) if isinstance(each, ast.stmt))


def scope(node: ast.AST) -> Scope:
    return around(parent(node) or node, ast.FunctionDef) or file_of(node).tree


def loops(node: ast.AST) -> list[Loop]:
    """Those around it in its own function, the innermost first."""
    own = itertools.takewhile(lambda each: each is not scope(node), ancestors(node))
    return [each for each in own if isinstance(each, Loop) and each is not node]


def block(node: ast.AST) -> list[ast.stmt]:
    """The statements among which its own stands."""
    own = statement(node)
    holder = parent(own) or own
    return next(value for _, value in ast.iter_fields(holder) if isinstance(value, list) and own in value)


def earlier(node: ast.AST) -> list[ast.stmt]:
    """In its block, the nearest first."""
    return block(node)[: block(node).index(statement(node))][::-1]


def later(node: ast.AST) -> list[ast.stmt]:
    return block(node)[block(node).index(statement(node)) + 1 :]


def is_before(one: ast.AST, other: ast.AST) -> bool:
    return file_of(one) is file_of(other) and span(one)[1] <= span(other)[0]


def find(root: ast.AST, kind: type[N]) -> list[N]:
    return [node for node in walk(root) if isinstance(node, kind)]


def calls(root: ast.AST, *names: str) -> list[ast.Call]:
    return [call for call in find(root, ast.Call) if name_of(call) in names]


def same(one: ast.AST | None, other: ast.AST | None) -> bool:
    return one is not None and other is not None and ast.unparse(one) == ast.unparse(other)


def owner(node: ast.AST | None) -> ast.expr | None:
    """`a.b` from `a.b.c` or `a.b.c(x)`."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.value if isinstance(node, ast.Attribute) else None


def argument(call: ast.AST | None, name: str, position: int | None = None) -> ast.expr | None:
    if not isinstance(call, ast.Call):
        return None
    by_position = call.args[position] if position is not None and position < len(call.args) else None
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), by_position)


def target(node: ast.AST) -> ast.expr | None:
    """What its statement assigns to."""
    match statement(node):
        case ast.Assign([ast.Name() | ast.Attribute() as found]) | ast.AnnAssign(found) | ast.AugAssign(found):
            return found
    return None


def reads(root: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(root) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def writes(root: ast.AST) -> set[str]:
    stored = {node.id for node in ast.walk(root) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return stored | {node.arg for node in ast.walk(root) if isinstance(node, ast.arg)}


def assignments(variable: ast.AST) -> list[ast.Assign]:
    """Of a name, the nearest earlier one in its function first; of an attribute, those in its class."""
    is_name = isinstance(variable, ast.Name)
    root = file_of(variable).tree if is_name else around(variable, ast.ClassDef) or file_of(variable).tree
    found = [node for node in find(root, ast.Assign) if any(same(each, variable) for each in node.targets)]
    if not is_name:
        return found
    own = scope(variable)
    if own is not root and name_of(variable) not in writes(own):
        return [node for node in reversed(found) if scope(node) is root]
    return [node for node in reversed(found) if scope(node) is own and is_before(node, variable)]


def value_of(variable: ast.AST | None) -> ast.expr | None:
    found = assignments(variable) if isinstance(variable, ast.Name | ast.Attribute) else []
    return found[0].value if found else None


def callers(function: ast.AST) -> list[ast.Call]:
    """In its own file. Building a class calls its `__init__`."""
    if not isinstance(function, ast.FunctionDef):
        return []
    holder = around(function, ast.ClassDef) if function.name == "__init__" else function
    found = calls(file_of(function).tree, holder.name if holder else "")
    return [call for call in found if scope(call) is not function]


def outwards(node: ast.AST) -> Iterator[ast.stmt]:
    """Its statement and those around it, and on from the call of its function, if there is only one."""
    seen: set[ast.AST] = set()
    while (own := scope(node)) not in seen:
        seen.add(own)
        inside = itertools.takewhile(lambda each: each is not scope(node), ancestors(node))  # noqa: B023
        yield from [each for each in inside if isinstance(each, ast.stmt)]
        handed = (
            call for call in calls(file_of(own).tree, "apply") if getattr(own, "name", "?") in map(name_of, call.args)
        )
        if len(found := [*callers(own), *handed]) == 1:
            node = found[0]


def side_by_side(one: ast.AST, other: ast.AST) -> tuple[ast.stmt, ast.stmt] | None:
    """The two statements of one block through which these run."""
    pairs = itertools.product(outwards(one), outwards(other))
    return next(((first, second) for first, second in pairs if first is not second and first in block(second)), None)


def constructor(node: ast.AST) -> ast.FunctionDef | None:
    """Of the class in which it stands."""
    holder = around(node, ast.ClassDef)
    methods = (each for each in holder.body if isinstance(each, ast.FunctionDef)) if holder else ()
    return next((method for method in methods if method.name == "__init__"), None)


def _imports(node: ast.AST) -> dict[str, str]:
    """By a module's full name, what the file calls it."""
    found = {}
    for each in (each for each in walk(file_of(node).tree) if isinstance(each, ast.Import | ast.ImportFrom)):
        for alias in each.names if scope(each) in (file_of(node).tree, scope(node)) else ():
            if isinstance(each, ast.ImportFrom):
                found[f"{each.module}.{alias.name}"] = alias.asname or alias.name
            else:
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                found[name] = alias.asname or name
    return found


def spelling(near: ast.AST, name: str) -> str:
    """`F.relu` for `torch.nn.functional.relu`, if the file has imported that so."""
    imported, head, tail = _imports(near), name, ""
    while head and head not in imported:
        head, dot, last = head.rpartition(".")
        tail = dot + last + tail
    return imported[head] + tail if head else name


def full_name(node: ast.AST | None) -> str:
    """The reverse of `spelling`; empty for what is not imported."""
    node = node.func if isinstance(node, ast.Call) else node
    if node is None or not all(isinstance(each, ast.Name | ast.Attribute) for each in walk(node)):
        return ""
    head, dot, tail = ast.unparse(node).partition(".")
    return next((name + dot + tail for name, alias in _imports(node).items() if alias == head), "")


def operand(call: ast.AST | None) -> ast.expr | None:
    """`x` from `x.f()`, `torch.f(x)`, `f(x)` or `self.f(x)`."""
    holder = owner(call)
    if holder is not None and not full_name(call) and text(holder) != "self":
        return holder
    return call.args[0] if isinstance(call, ast.Call) and call.args else None


def new_name(near: ast.AST, wanted: str) -> str:
    taken = {name_of(node) for node in ast.walk(file_of(near).tree)} | writes(file_of(near).tree)
    names = (f"{wanted}{number if number > 1 else ''}" for number in itertools.count(1))
    return next(name for name in names if name not in taken)
