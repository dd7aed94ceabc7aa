"""Follow a setting, such as a learning rate, back to where it is written down."""

import ast
from collections.abc import Iterator

from gradwhy.editing import tree
from gradwhy.editing.files import file_of, parent
from gradwhy.text.syntax import name_of

MAX_HOPS = 6


def number(node: ast.AST | None) -> float | None:
    match node:
        case ast.Constant(int() | float() as value) if not isinstance(value, bool):
            return float(value)
    return None


def origins(node: ast.expr | None, hops: int = MAX_HOPS) -> Iterator[ast.expr]:
    """Itself, and each expression of its file from which it may have its value."""
    if node is not None and hops:
        yield node
        for source in _sources(node):
            yield from origins(source, hops - 1)


def literal(node: ast.expr | None) -> ast.expr | None:
    return next((each for each in origins(node) if number(each) is not None), None)


def flag(node: ast.expr) -> ast.Call | None:
    """The `add_argument` that gives `args.name` its value."""
    for call in tree.calls(file_of(node).tree, "add_argument") if isinstance(node, ast.Attribute) else ():
        destination = getattr(tree.argument(call, "dest"), "value", None)
        if name_of(node) in ([destination] if destination else attributes(call)):
            return call
    return None


def spellings(added: ast.Call) -> list[str]:
    return [str(each.value) for each in added.args if isinstance(each, ast.Constant)]


def attributes(added: ast.Call) -> list[str]:
    """`learning_rate` for `--learning-rate`."""
    return [name.lstrip("-").replace("-", "_") for name in spellings(added)]


def _sources(node: ast.expr) -> list[ast.expr | None]:
    root = file_of(node).tree
    match node:
        case ast.Name():
            return [tree.value_of(node)] if tree.assignments(node) else [*_passed(node), *_unpacked(root, node)]
        case ast.Attribute() if added := flag(node):
            return [tree.argument(added, "default")]
        case ast.Attribute(_, name):
            fields = [each for kind in (ast.Assign, ast.AnnAssign) for each in tree.find(root, kind)]
            fields = [each for each in fields if isinstance(parent(each), ast.ClassDef)]
            declared = [vars(each)["value"] for each in fields if name_of(tree.target(each)) == name]
            return [tree.value_of(node), *_keywords(root, name), *declared]
        case ast.Subscript(_, ast.Constant(str() as name)):
            pairs = (pair for table in tree.find(root, ast.Dict) for pair in zip(table.keys, table.values, strict=True))
            return [*(value for key, value in pairs if getattr(key, "value", None) == name), *_keywords(root, name)]
    return []


def _unpacked(root: ast.AST, variable: ast.Name) -> Iterator[ast.expr]:
    """From `a, b = 1, 2`."""
    for assignment in tree.find(root, ast.Assign):
        match assignment:
            case ast.Assign([ast.Tuple(names)], ast.Tuple(given)):
                yield from (value for name, value in zip(names, given, strict=False) if tree.same(name, variable))


def _keywords(root: ast.AST, name: str) -> list[ast.expr]:
    return [each.value for each in tree.find(root, ast.keyword) if each.arg == name and number(each.value) is not None]


def _passed(variable: ast.Name) -> list[ast.expr | None]:
    """What the callers of its function give for it, and its default."""
    function = tree.scope(variable)
    if not isinstance(function, ast.FunctionDef):
        return []
    given, names = function.args, [each.arg for each in function.args.args if each.arg != "self"]
    defaults = dict(zip(reversed(names), reversed(given.defaults), strict=False))
    defaults |= {each.arg: value for each, value in zip(given.kwonlyargs, given.kw_defaults, strict=True) if value}
    position = names.index(variable.id) if variable.id in names else None
    return [*(tree.argument(call, variable.id, position) for call in tree.callers(function)), defaults.get(variable.id)]
