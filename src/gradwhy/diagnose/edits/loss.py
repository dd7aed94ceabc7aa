"""Edits for `rules/loss.py`, `rules/curve.py` and `rules/structure.py`: what the loss is given, and its sign."""

import ast
import re

from gradwhy.diagnose.edits.fault import Edits, Fault, edit, quoted
from gradwhy.editing import expressions, statements, tree
from gradwhy.editing.expressions import atom
from gradwhy.editing.files import Splice, file_of, parent, text
from gradwhy.evidence.losses import Criterion
from gradwhy.text.syntax import name_of

_SQUASHES = ("softmax", "sigmoid", "relu", "tanh", "softplus")


def _criterion(fault: Fault) -> Criterion | None:
    found = [each for objective in (fault.evidence.objectives or {}).values() for each in objective.criteria]
    return next((each for each in found if each.site in fault.finding.sites), found[0] if found else None)


def _kind(node: ast.AST) -> str:
    """Of the function or the layer that it calls."""
    return name_of((tree.value_of(node.func) if isinstance(node, ast.Call) else None) or node).lower()


def logarithms(fault: Fault, node: ast.AST) -> Edits:
    criterion = _criterion(fault)
    if criterion is None or criterion.op not in ("nll_loss", "kl_div"):
        return
    if _kind(node) == "softmax" and isinstance(node, ast.Call):
        call = tree.value_of(node.func) or node
        name = "LogSoftmax" if name_of(call) == "Softmax" else "log_softmax"
        yield edit(f"use `{name}`", expressions.rename(call, name))
    if (given := tree.argument(fault.at(criterion.site), "input", 0)) is not None:
        is_probability = criterion.traits.get("probabilities") or _kind(node) in ("softmax", "sigmoid")
        function = tree.spelling(given, "torch.nn.functional.log_softmax")
        code = f"{atom(given)}.log()" if is_probability else f"{function}({text(given)}, dim=1)"
        yield edit("give the loss log-probabilities", expressions.replace(given, code))


def take_off_the_end(fault: Fault, node: ast.AST) -> Edits:
    """A script that reads the outputs as probabilities elsewhere keeps them, and gets another loss."""
    criterion, holder = _criterion(fault), parent(node)
    if _kind(node) not in _SQUASHES or (criterion and criterion.op in ("nll_loss", "kl_div")):
        return
    if _kind(node) == "sigmoid" and re.search(r"[<>]=? *0?\.5\b|\.round\(\)", file_of(node).text):
        names = {"BCEWithLogitsLoss": "BCELoss", "binary_cross_entropy_with_logits": "binary_cross_entropy"}
        if losses := [
            expressions.rename(call, names[name_of(call)]) for call in tree.calls(file_of(node).tree, *names)
        ]:
            yield edit("use the loss that takes probabilities", *losses)
    what = f"take the `{name_of(node)}` off the end of the model"
    if not (tree.full_name(node).startswith("torch.nn.") and name_of(node)[0].isupper()):
        if (given := tree.operand(node)) is not None:
            is_all = tree.same(tree.target(node), given) and holder is tree.statement(node)
            yield edit(what, statements.remove(node) if is_all else expressions.replace(node, given))
    elif tree.loops(node):
        for layers in tree.find(tree.scope(node), ast.Starred):
            yield edit(what, expressions.replace(layers.value, f"{atom(layers.value)}[:-1]"))
    else:
        yield edit(what, statements.remove(node) if name_of(holder) == "append" else expressions.drop(node))


def classes_second(fault: Fault, node: ast.AST) -> Edits:
    criterion, scores, targets = _criterion(fault), tree.argument(node, "input", 0), tree.argument(node, "target", 1)
    if criterion is None or scores is None or targets is None:
        return
    moved = [expressions.replace(each, f"{atom(each)}.movedim(-1, 1)") for each in (scores, targets)]
    if "targets-last" in criterion.traits or "features-last" in criterion.traits:
        yield edit("put the classes on axis 1", *moved[: 1 + ("targets-last" in criterion.traits)])
    if criterion.kind == "binary" and (criterion.lowest_target, criterion.highest_target) == (-1, 1):
        yield edit("map the targets to 0 and 1", expressions.replace(targets, f"({text(targets)} + 1) / 2"))


def one_shape(fault: Fault, node: ast.AST) -> Edits:
    found = (each for objective in (fault.evidence.objectives or {}).values() for each in objective.broadcasts)
    broadcast = next((each for each in found if each.site == fault.finding.site), None)
    match node:
        case ast.BinOp(one, _, other) | ast.Call(_, [one, other, *_]) if broadcast:
            sides = [(one, other)[place] for place in broadcast.operands]
        case _:
            return
    for side in sides:
        if name_of(side) in ("squeeze", "unsqueeze") and (inner := tree.operand(side)):
            yield edit(f"take out the `{name_of(side)}`", expressions.replace(side, inner))
    for side, longer, shorter in zip(sides, broadcast.shapes, broadcast.shapes[::-1], strict=True):
        for axis in [
            axis for axis in range(len(longer)) if longer[:axis] + longer[axis + 1 :] == shorter and longer[axis] == 1
        ][:1]:
            what = f"take axis {axis} out of {quoted(side, 'the one side')}"
            yield edit(what, expressions.replace(side, f"{atom(side)}.squeeze({axis})"))
            if (made := tree.value_of(side) if isinstance(side, ast.Name) else None) is not None:
                yield edit(what, expressions.replace(made, f"{atom(made)}.squeeze({axis})"))
    yield edit("give both one shape", expressions.replace(sides[0], f"{atom(sides[0])}.reshape_as({text(sides[1])})"))


def flip_sign(fault: Fault, node: ast.AST) -> Edits:
    if (flag := tree.argument(node, "maximize")) is not None:
        yield edit("leave out `maximize`", expressions.drop(flag))
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        yield edit("take the minus sign out", expressions.replace(node, node.operand))
    elif isinstance(own := tree.statement(node), ast.AugAssign) and isinstance(own.op, ast.Add):
        yield edit("subtract the gradient", expressions.replace(own, f"{text(own.target)} -= {text(own.value)}"))
    elif (loss := tree.owner(fault.backward)) is not None:
        value = tree.value_of(loss) or loss
        yield edit("put a minus sign before the loss", expressions.replace(value, f"-{atom(value)}"))


def add_activations(fault: Fault, _: ast.AST) -> Edits:
    stacks = fault.evidence.structure.stacks if fault.evidence.structure else []
    for stack in (each for each in stacks if each.layers[0].site == fault.finding.site):
        splices: dict[ast.AST, Splice] = {}
        for layer in stack.layers[:-1]:
            if (node := fault.at(layer.site)) is None:
                return
            holder, relu = parent(node), tree.spelling(node, "torch.nn.ReLU")
            if not layer.listed:
                while isinstance(holder, ast.Call) and any(word in _kind(holder) for word in ("norm", "bn")):
                    node, holder = holder, parent(holder)
                function = "F.relu" if "F" in tree.reads(file_of(node).tree) else tree.spelling(node, "torch.relu")
                splices[node] = expressions.replace(node, f"{function}({text(node)})")
            elif holder and name_of(holder) == "append" and (layers := tree.owner(holder)):
                splices[node] = statements.after(node, f"{text(layers)}.append({relu}())")
            elif isinstance(holder, ast.Call | ast.List):
                splices[node] = expressions.add_after(node, f"{relu}()")
        yield edit("put a ReLU after each layer but the last", *expressions.nested(splices))
