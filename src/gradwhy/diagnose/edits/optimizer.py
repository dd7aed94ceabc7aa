"""Edits for `rules/optimizer.py` and `rules/twins.py`: what an optimizer holds, and whether it steps."""

import ast
import itertools

from gradwhy.diagnose.context import attribute_path
from gradwhy.diagnose.edits import loops
from gradwhy.diagnose.edits.fault import Edits, Fault, edit, quoted, stepped_by
from gradwhy.editing import expressions, statements, tree
from gradwhy.editing.files import file_of, text
from gradwhy.text.syntax import name_of


def right_network(fault: Fault, node: ast.AST) -> Edits:
    """Either of the finding's two lines may name the wrong one."""
    pairs = zip(*(name.split(".") for name in fault.finding.twins or ("", "")), strict=False)
    if (twins := next((pair for pair in pairs if pair[0] != pair[1]), None)) is None:
        return
    for place in (node, *fault.related):
        is_listing = bool(tree.calls(tree.statement(place), "parameters"))
        old, new = twins[::-1] if is_listing else twins
        roots = [place, *filter(None, [tree.value_of(tree.argument(place, "params", 0))])]
        uses = [
            each for root in roots for each in tree.find(root, ast.expr) if isinstance(each, ast.Name | ast.Attribute)
        ]
        for use in [each for each in uses if name_of(each) == old][:1]:
            yield edit(f"use `{new}` in place of {quoted(use)}", expressions.rename(use, new))


def _held(fault: Fault) -> ast.expr | None:
    """Where the optimizer's parameters are listed."""
    given = tree.argument(fault.built, "params", 0)
    return (tree.value_of(given) if isinstance(given, ast.Name) else None) or given


def hold_all(fault: Fault, _: ast.AST) -> Edits:
    """A slice, a filter or a part of the model, where the whole was meant."""
    held = _held(fault)
    listings = tree.calls(held, "parameters") if held and not fault.finding.twins else []
    for listing in listings:
        for part in itertools.takewhile(
            lambda each: isinstance(each, ast.expr | ast.comprehension), tree.ancestors(listing)
        ):
            is_filter = name_of(part) == "filter" or isinstance(part, ast.ListComp | ast.GeneratorExp)
            if isinstance(part, ast.Subscript) or (is_filter and "requires_grad" in text(part)):
                code = text(listing) if part is tree.argument(fault.built, "params", 0) else f"list({text(listing)})"
                yield edit(f"give the optimizer all of {quoted(listing)}", expressions.replace(part, code))
    whole = held and fault.model_near(held)
    if held and whole and listings == [held] and text(held).startswith((f"{whole}.", f"{whole}[")):
        yield edit(f"give the optimizer all of `{whole}`", expressions.replace(held, f"{whole}.parameters()"))


def hold_more(fault: Fault, _: ast.AST) -> Edits:
    held, first = _held(fault), fault.parameters[0]
    if held is None or fault.finding.twins:
        return
    root, dot, path = fault.context.module_of(fault.parameters)[0].partition(".")
    is_method = tree.around(held, ast.ClassDef) is not None and "self" in tree.reads(held)
    owner = fault.name_near(held, root.partition("[")[0]) or ("self" if is_method else None)
    if owner is None:
        return
    name = owner + root[len(root.partition("[")[0]) :] + dot + path
    name = attribute_path(name.partition(".")[0], name.partition(".")[2]) if "." in name else name
    is_single = len(fault.parameters) == 1 and (first.model is None or name.endswith(first.path.rpartition(".")[2]))
    more, what = name if is_single else f"*{name}.parameters()", f"give the optimizer `{name}` too"
    if not isinstance(held, ast.List):
        yield edit(what, expressions.replace(held, f"[*{expressions.atom(held)}, {more}]"))
    elif held.elts:
        group = f'{{"params": {f"[{name}]" if is_single else more[1:]}}}'
        yield edit(what, expressions.add_after(held.elts[-1], group if isinstance(held.elts[0], ast.Dict) else more))


def build_later(fault: Fault, node: ast.AST) -> Edits:
    """After the line that makes the weights. Its schedulers go with it."""
    if (flag := tree.argument(node, "assign")) is not None:
        yield edit("load the values into the tensors that are there", expressions.drop(flag))
    carried = list(filter(None, (fault.at(each.built) for each in fault.evidence.schedulers)))
    first = fault.parameters[0]
    for making in dict.fromkeys(filter(None, (node, fault.at(first.placed), fault.at(first.built)))):
        if (built := fault.built) is not None and making is not built and not fault.finding.twins:
            yield from loops.reorder(making, built, *carried)


def add_step(fault: Fault, _: ast.AST) -> Edits:
    backward = fault.at(fault.parameters[0].backward)
    name = fault.optimizer_near(backward) if backward else None
    if backward is None or name is None:
        return
    if (step := fault.step) is not None and tree.loops(backward)[:1] != tree.loops(step)[:1]:
        yield edit("move the step into the loop", *statements.move_after(step, loops.after_clipping(backward)))
    if any((other := stepped_by(each)) and text(other) == name for each in tree.calls(tree.scope(backward), "step")):
        return  # it stands under a condition, which a second step would get around
    for last in _ends_of_turn(backward, name) or [backward]:
        yield from _step_after(last, name)


def _ends_of_turn(backward: ast.AST, name: str) -> list[ast.AST]:
    """The last backward after its own clearing, and before another's."""
    found: list[ast.AST] = []
    for clearing in tree.calls(tree.scope(backward), "zero_grad"):
        holder = tree.owner(clearing)
        if holder and text(holder) == name:
            turn = itertools.takewhile(lambda each: not tree.calls(each, "zero_grad"), tree.later(clearing))
            found += [call for each in turn for call in tree.calls(each, *loops.BACKWARDS)][-1:]
    return found


def _step_after(backward: ast.AST, name: str) -> Edits:
    place, all_steps = loops.after_clipping(backward), tree.calls(tree.scope(backward), "step")
    for step in [call for each in tree.later(place)[:2] for call in tree.calls(each, "step")][:1]:
        other = stepped_by(step)
        if other and sum(tree.same(stepped_by(each), other) for each in all_steps) > 1:
            yield edit(f"step `{name}` here, in place of {quoted(other)}", expressions.replace(other, name))
            return
    scaler = tree.owner(scaled) if name_of(scaled := tree.owner(backward)) == "scale" else None
    code = f"{text(scaler)}.step({name})" if scaler else f"{name}.step()"
    updates = [call for call in tree.calls(tree.scope(backward), "update") if tree.same(tree.owner(call), scaler)]
    if updates and tree.is_before(backward, updates[0]):
        yield edit(f"call `{code}`", statements.before(updates[0], code))
    yield edit(f"call `{code}` after the backward", statements.after(place, code))


def build_once(fault: Fault, node: ast.AST) -> Edits:
    function = tree.scope(node)
    for decorator in function.decorator_list if isinstance(function, ast.FunctionDef) else ():
        if name_of(decorator) == "property":
            cached = tree.spelling(node, "functools.cached_property")
            yield edit("let the property keep its value", expressions.replace(decorator, cached))
    yield from loops.hoist(fault, node)


def build_scaler_once(fault: Fault, node: ast.AST) -> Edits:
    optimizer = fault.optimizer
    if optimizer and optimizer.scalers > 2 and (built := fault.at(optimizer.scaler_built)):
        yield from loops.hoist(fault, built)
    elif (scaler := tree.owner(node)) and not tree.calls(file_of(node).tree, "update"):
        yield edit("update the scaler after each step", statements.after(node, f"{text(scaler)}.update()"))
