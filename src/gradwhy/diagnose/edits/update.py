"""Edits for `rules/update.py` and `rules/ranks.py`: an update that is lost or undone."""

import ast

from gradwhy.diagnose.edits.fault import Edits, Fault, edit, quoted
from gradwhy.editing import expressions, tree
from gradwhy.editing.files import text
from gradwhy.text.syntax import name_of


def update_in_place(_: Fault, node: ast.AST) -> Edits:
    match own := tree.statement(node):
        case ast.Assign([weight], ast.BinOp(old, ast.Sub() | ast.Add() as op, change)) if tree.same(weight, old):
            code = f"{'-=' if isinstance(op, ast.Sub) else '+='} {text(change)}"
            yield edit("update the weight in place", expressions.replace(own, f"{text(weight)} {code}"))
            yield edit("update the weight in place", expressions.replace(own, f"{text(weight)}.data {code}"))


def keep_float32(_: Fault, node: ast.AST) -> Edits:
    holder = tree.owner(node)
    if not isinstance(node, ast.Call):
        return
    halves = [each for each in (*node.args, *(k.value for k in node.keywords)) if name_of(each).endswith("float16")]
    is_alone = len(node.args) + len(node.keywords) == len(halves)
    if holder and is_alone and name_of(node) in ("half", "bfloat16", "to"):
        yield edit("keep the weights in float32", expressions.replace(node, holder))
    elif halves and name_of(node) != "autocast":
        yield edit("keep the weights in float32", expressions.drop(halves[0]))


def fresh_casts(_: Fault, node: ast.AST) -> Edits:
    for call in tree.calls(node.items[0] if isinstance(node, ast.With) else node, "autocast"):
        yield edit(
            "let `autocast` cast the weights anew each time", expressions.set_keyword(call, "cache_enabled", "False")
        )


def copy_the_other_way(_: Fault, node: ast.AST) -> Edits:
    """The lagging network is copied into the live one."""
    source = tree.argument(node, "state_dict", 0)
    if name_of(node) == "load_state_dict" and name_of(source) == "state_dict":
        one, other = tree.owner(node), tree.owner(source)
        if not (one and other):
            return
        for call in tree.callers(tree.scope(node)) if {text(one), text(other)} <= tree.writes(tree.scope(node)) else ():
            if len(call.args) == 2:
                first, second = call.args
                yield edit(
                    "swap the two networks", expressions.replace(first, second), expressions.replace(second, first)
                )
        what = f"copy {quoted(one)} into {quoted(other)}"
        yield edit(what, expressions.replace(one, other), expressions.replace(other, one))


def through_the_wrapper(_: Fault, node: ast.AST) -> Edits:
    """Only a call of the wrapper itself makes the ranks average their gradients."""
    for inner in tree.find(node.func, ast.Attribute) if isinstance(node, ast.Call) else ():
        if inner.attr == "module" and isinstance(node, ast.Call):
            yield edit(f"call {quoted(inner.value)} itself", expressions.replace(node.func, inner.value))
