"""Steps that several edits share: finding the lines of a training loop, and moving a line out of it."""

import ast
import itertools

from gradwhy.diagnose.edits.fault import Edits, Fault, edit, quoted
from gradwhy.editing import expressions, statements, tree
from gradwhy.editing.files import Splice, file_of, line_name, parent, span, text
from gradwhy.text.syntax import name_of

BACKWARDS = ("backward", "manual_backward")
CLIPS = ("clip_grad_norm_", "clip_grad_value_", "clip_grad_norm", "unscale_")
_GENERATORS = ("parameters", "named_parameters", "filter", "map", "chain", "zip")


def backwards_near(node: ast.AST) -> list[ast.Call]:
    return [call for call in tree.calls(tree.scope(node), *BACKWARDS) if tree.scope(call) is tree.scope(node)]


def outside_with(node: ast.AST) -> ast.stmt:
    """Its statement, or the `with` blocks around that."""
    own = tree.statement(node)
    while isinstance(holder := parent(own), ast.With):
        own = holder
    return own


def after_clipping(backward: ast.AST) -> ast.stmt:
    """The last statement that belongs before the step."""
    own = outside_with(backward)
    following = itertools.takewhile(lambda each: not tree.calls(each, "zero_grad", *BACKWARDS), tree.later(own))
    return [own, *(each for each in following if tree.calls(each, *CLIPS))][-1]


def before_clipping(step: ast.AST) -> ast.stmt:
    clips = itertools.takewhile(lambda each: tree.calls(each, *CLIPS), tree.earlier(step))
    return [tree.statement(step), *clips][-1]


def hoist(_: Fault, node: ast.AST) -> Edits:
    """What is built or set again and again is done once."""
    own = tree.statement(node)
    if not isinstance(own, ast.Assign | ast.Expr):
        return
    what, function, around = quoted(tree.target(own) or own), tree.scope(own), tree.loops(own)
    twins = (each for each in tree.find(file_of(own).tree, type(own)) if each is not own and tree.same(each, own))
    if any(not tree.loops(each) or set(tree.loops(each)) < set(around) for each in twins):
        yield edit(f"leave out the second {what}", statements.remove(own))
        return
    free = list(itertools.takewhile(lambda loop: not _depends_on(own, loop), around))
    is_repeated = any(tree.loops(call) for call in tree.callers(function))
    if isinstance(function, ast.FunctionDef) and len(free) == len(around) and (is_repeated or not around):
        yield from _out_of_function(own, function, what)
    if free:
        yield edit(f"move {what} before the loop", *statements.move_before(own, free[-1]))


def _depends_on(own: ast.stmt, root: ast.AST) -> bool:
    return bool((tree.reads(own) - tree.writes(own)) & tree.writes(root))


def _out_of_function(own: ast.stmt, function: ast.FunctionDef, what: str) -> Edits:
    local, calls = (tree.reads(own) - tree.writes(own)) & tree.writes(function), tree.callers(function)
    variable, constructor = tree.target(own), tree.constructor(function)
    if isinstance(own, ast.Expr) and len(function.body) == len(calls) == 1:  # a helper that does nothing else
        call = tree.statement(calls[0])
        if tree.loops(call):
            yield edit(f"move {quoted(call)} before the loop", *statements.move_before(call, tree.loops(call)[-1]))
        elif isinstance(caller := tree.scope(call), ast.FunctionDef):
            yield from _out_of_function(call, caller, quoted(call))
    elif constructor and constructor is not function and local <= {"self"}:
        uses = [
            each for each in tree.find(function, ast.Name) if isinstance(variable, ast.Name) and each.id == variable.id
        ]
        renamed = [expressions.replace(each, f"self.{each.id}") for each in uses if each is not variable]
        code = "self." * bool(uses) + statements.code_of(own, constructor.body[-1])
        moved = statements.after(constructor.body[-1], code), statements.remove(own, with_comment=True)
        yield edit(f"move {what} into `__init__`", *moved, *renamed)
    elif isinstance(variable, ast.Name) and len(calls) == 1 and tree.loops(calls[0]):
        yield from _to_caller(own, variable.id, function, calls[0], local)


def _to_caller(own: ast.stmt, name: str, function: ast.FunctionDef, call: ast.Call, local: set[str]) -> Edits:
    declared = [each for each in function.args.args if each.arg != "self"]
    given = {each.arg: tree.argument(call, each.arg, place) for place, each in enumerate(declared)}
    if not declared or function.args.defaults or not all(given.get(each) for each in local):
        return

    def in_caller(node: ast.AST) -> str | None:
        return text(value) if isinstance(node, ast.Name) and node.id in local and (value := given[node.id]) else None

    needed = {each for variable in local for each in tree.reads(given[variable] or call)}
    if free := list(itertools.takewhile(lambda loop: not needed & tree.writes(loop), tree.loops(call))):
        end = span(declared[-1])[1]
        yield edit(
            f"build `{name}` once, before the loop, and pass it to `{function.name}`",
            statements.remove(own),
            statements.before(free[-1], expressions.rewritten(own, in_caller)),
            Splice(file_of(own), end, end, f", {name}"),
            expressions.set_keyword(call, name, name) if call.keywords else expressions.add_after(call.args[-1], name),
        )


def keep_generator(_: Fault, node: ast.AST) -> Edits:
    """A generator that is read twice is empty the second time."""
    for assignment in tree.find(file_of(node).tree, ast.Assign):
        variable, value = tree.target(assignment), assignment.value
        is_lazy = isinstance(value, ast.GeneratorExp) or (isinstance(value, ast.Call) and name_of(value) in _GENERATORS)
        if variable and is_lazy:
            uses = [each for each in tree.find(file_of(node).tree, type(variable)) if tree.same(each, variable)]
            if len(uses) > 2 or any(tree.loops(each) or tree.scope(each) is not tree.scope(variable) for each in uses):
                code = f"[{text(value)[1:-1]}]" if isinstance(value, ast.GeneratorExp) else f"list({text(value)})"
                yield edit(f"keep {quoted(variable)} as a list", expressions.replace(value, code))


def reorder(first: ast.AST, second: ast.AST, *carried: ast.AST) -> Edits:
    """So that `first` runs before `second`, which takes the `carried` statements of its block with it."""
    if (pair := tree.side_by_side(first, second)) is None or not tree.is_before(pair[1], pair[0]):
        return
    one, other = pair
    if not isinstance(other, ast.Assign | ast.Expr):
        return
    moving = [other, *(each for each in tree.later(other) if each in map(tree.statement, carried))]
    moving = [each for each in moving if tree.is_before(each, one)]
    code = f"\n{statements.indentation(one)}".join(statements.code_of(each, one) for each in moving)
    names, removals = quoted(tree.target(other) or other), (statements.remove(each, True) for each in moving)
    yield edit(f"move {names} after {line_name(one)}", statements.after(one, code), *removals)
    if isinstance(one, ast.Assign | ast.Expr):
        yield edit(f"move {line_name(one)} before {names}", *statements.move_before(one, other))
