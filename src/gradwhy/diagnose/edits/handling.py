"""Edits for `rules/handling.py` and `rules/backward.py`: the order of clearing, backward, clipping and the step."""

import ast
import itertools

from gradwhy.diagnose.edits import loops
from gradwhy.diagnose.edits.fault import Edits, Fault, edit, quoted, stepped_by
from gradwhy.editing import expressions, statements, tree
from gradwhy.editing.files import file_of, parent, text
from gradwhy.text.syntax import name_of


def add_backward(fault: Fault, step: ast.AST) -> Edits:
    waiting = [each for each in fault.related if tree.target(each) and tree.scope(each) is tree.scope(step)]
    closure = name_of(tree.argument(step, "closure", 0))
    for function in (each for each in tree.find(file_of(step).tree, ast.FunctionDef) if each.name == closure):
        for result in (each for each in tree.find(function, ast.Return) if isinstance(each.value, ast.Name)):
            code = f"{name_of(result.value)}.backward()"
            yield edit(f"call `{code}` in the closure", statements.before(result, code))
    earlier = [each for each in tree.find(tree.scope(step), ast.Assign) if tree.is_before(each, step)][::-1]
    names = [text(variable) for each in (*waiting, *earlier) if (variable := tree.target(each))]
    losses = [name for name in names[len(waiting) :] if "loss" in name.lower() or name.startswith("err")]
    scaler = tree.owner(step) if stepped_by(step) is not tree.owner(step) else None
    for name in list(dict.fromkeys([*names[: len(waiting)], *losses]))[:3]:
        code = f"{text(scaler)}.scale({name}).backward()" if scaler else f"{name}.backward()"
        yield edit(f"call `{code}` before the step", statements.before(loops.before_clipping(step), code))


def _turn(node: ast.AST) -> list[ast.Call]:
    """The backward calls between the step before and this node, the first of them first."""
    steps = [each for each in tree.calls(tree.scope(node), "step") if tree.is_before(each, node)]
    found = [each for each in loops.backwards_near(node) if tree.is_before(each, node)]
    own = [each for each in found if all(tree.is_before(step, each) for step in steps)]
    return own or found[-1:]


def move_clearing(fault: Fault, clearing: ast.AST) -> Edits:
    if name_of(clearing) != "zero_grad":
        return
    others = [each for each in tree.calls(tree.scope(clearing), "zero_grad") if each is not clearing]
    if any(tree.loops(each) or not tree.loops(clearing) for each in others):
        yield edit(f"leave out this {quoted(clearing)}", statements.remove(clearing))
    step, is_accumulating = fault.step, not fault.finding.stuck or _accumulates(fault)
    for backward in [] if is_accumulating else _turn(clearing)[:1]:
        moved = statements.move_before(clearing, loops.outside_with(backward))
        yield edit(f"move {quoted(clearing)} before the backward", *moved)
    if step is not None and tree.scope(step) is tree.scope(clearing):
        yield edit(f"move {quoted(clearing)} after the step", *statements.move_after(clearing, step))


def _accumulates(fault: Fault) -> bool:
    own = (curve for curve in fault.evidence.curves or () if fault.at(curve.site) is fault.backward)
    return any(curve.passes > 1.5 * curve.steps > 0 for curve in own)


def add_clearing(fault: Fault, step: ast.AST) -> Edits:
    is_by_hand = not fault.context.holders(fault.parameters[0])
    name = fault.model_near(step) if is_by_hand else fault.optimizer_near(step)
    if is_by_hand and isinstance(update := tree.statement(step), ast.AugAssign):
        for gradient in [each for each in tree.find(update.value, ast.Attribute) if each.attr == "grad"][:1]:
            yield edit("clear the gradient after the update", statements.after(update, f"{text(gradient)} = None"))
    if name is None:
        return
    code, clearings = f"{name}.zero_grad()", tree.calls(tree.scope(step), "zero_grad")
    outside = [each for each in clearings if text(each) == code and set(tree.loops(each)) < set(tree.loops(step))]
    moved = [statements.remove(each) for each in outside]
    for backward in [] if _accumulates(fault) else _turn(step)[:2]:
        place = loops.outside_with(backward)
        for other in [call for each in tree.earlier(place)[:1] for call in tree.calls(each, "zero_grad")]:
            holder = tree.owner(other)
            if holder and sum(tree.same(each, other) for each in clearings) > 1:
                yield edit(f"clear `{name}` here, in place of {quoted(holder)}", expressions.replace(holder, name))
        yield edit(f"call `{code}` before each backward", statements.before(place, code), *moved)
    updates = list(itertools.takewhile(lambda each: tree.calls(each, "update"), tree.later(step)))
    is_shared = len({curve.site for curve in fault.evidence.curves or ()}) > 1 and not _accumulates(fault)
    if not (is_by_hand or is_shared):  # or another loss would fill them again before their own
        yield edit(f"call `{code}` after each step", statements.after([step, *updates][-1], code), *moved)


def move_clipping(fault: Fault, clipping: ast.AST) -> Edits:
    own, holder = tree.statement(clipping), parent(tree.statement(clipping))
    own = holder if isinstance(holder, ast.If) and holder.body == [own] and not holder.orelse else own
    steps = [each for each in tree.calls(tree.scope(clipping), "step") if each.args == [] or stepped_by(each)]
    known = [fault.at(optimizer.step_site) for optimizer in fault.evidence.optimizers]
    steps = sorted((each for each in steps if each in known), key=lambda each: abs(each.lineno - own.lineno))
    for step in (each for each in steps[:2] if tree.statement(each) not in tree.later(own)[:1]):
        yield edit("clip between the backward and the step", *statements.move_before(own, step))
