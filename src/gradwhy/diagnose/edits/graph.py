"""Edits for `rules/graph.py`: gradients that are switched off, ops with no derivative, and false copies."""

import ast

from gradwhy.diagnose.edits.cuts import patches_over
from gradwhy.diagnose.edits.fault import Edits, Fault, edit, quoted
from gradwhy.editing import expressions, statements, tree
from gradwhy.editing.expressions import atom
from gradwhy.editing.files import line_name, parent, text
from gradwhy.text.syntax import name_of

_SWITCHES = ("no_grad", "inference_mode", "set_grad_enabled")
_STEPS = ("sign", "sgn", "round", "floor", "ceil", "trunc", "clamp", "clip", "clamp_min", "clamp_max")
_COMPARISONS = ("gt", "ge", "lt", "le")
_CASTS = ("float", "to", "type_as", "type", "double")


def switch_gradients_on(fault: Fault, node: ast.AST) -> Edits:
    own = tree.statement(node)
    if isinstance(own, ast.FunctionDef) and isinstance(node, ast.expr) and name_of(node) in _SWITCHES:
        yield edit(f"take `@{text(node)}` off `{own.name}`", statements.undecorate(node))
    elif isinstance(own, ast.With) and len(own.items) == 1 and name_of(own.items[0].context_expr) in _SWITCHES:
        yield from _out_of_block(fault, own)
    elif isinstance(own, ast.Expr) and name_of(own.value) == "set_grad_enabled":
        function, no_grad = tree.scope(own), tree.spelling(own, "torch.no_grad")
        if isinstance(function, ast.FunctionDef):
            removals = (statements.remove(call) for call in tree.calls(function, "set_grad_enabled"))
            decorator = statements.decorate(function, f"{no_grad}()")
            yield edit(f"switch gradients off for `{function.name}` alone", decorator, *removals)
        if tree.later(own):
            code = f"{tree.spelling(own, 'torch.set_grad_enabled')}(True)"
            yield edit("switch gradients back on afterwards", statements.after(tree.later(own)[-1], code))


def _out_of_block(fault: Fault, block: ast.With) -> Edits:
    """As little as possible, since the rest of the block may be meant to have no graph."""
    body, inside = block.body, [tree.statement(node) for node in fault.related]
    for own in sorted(body, key=lambda each: each not in inside)[:4] if len(body) > 1 else ():
        what = f"move {line_name(own)} out of the block"
        if not any(tree.writes(each) & tree.reads(own) for each in tree.earlier(own)):
            yield edit(what, *statements.move_before(own, block))
        elif not any(tree.writes(own) & tree.reads(each) for each in tree.later(own)):
            yield edit(what, *statements.move_after(own, block))
    yield edit(f"take out `with {text(block.items[0].context_expr)}`", *statements.unblock(block))


def draw_with_gradient(_: Fault, node: ast.AST) -> Edits:
    mean, std = tree.argument(node, "mean", 0), tree.argument(node, "std", 1)
    if name_of(node) == "sample":
        yield edit("draw with `rsample`", expressions.rename(node, "rsample"))
    elif tree.full_name(node) == "torch.normal" and mean and std:
        noise = f"{tree.spelling(node, 'torch.randn_like')}({text(std)})"
        yield edit("draw the noise by itself", expressions.replace(node, f"{text(mean)} + {atom(std)} * {noise}"))


def straight_through(fault: Fault, node: ast.AST) -> Edits:
    """The values stay as they are, and the gradient passes as if the op were not there."""
    soft = node.left if isinstance(node, ast.Compare) else tree.operand(node)
    is_gate = isinstance(node, ast.Compare) or name_of(node) in _COMPARISONS
    if soft is None or not (is_gate or name_of(node) in _STEPS):
        return
    hard = _with_cast(node)
    if is_gate and (hard is node or name_of(node) in ("lt", "le") or "<" in text(node)):
        return
    name, first = text(soft), []
    if not isinstance(soft, ast.Name | ast.Attribute):
        if any(isinstance(each, ast.Lambda | ast.ListComp | ast.GeneratorExp) for each in tree.ancestors(node)):
            return
        name = tree.new_name(node, "soft")
        first = [statements.before(node, f"{name} = {expressions.standalone(soft)}")]
    code = expressions.rewritten(hard, lambda each: name if each is soft else None)
    splice = expressions.replace(hard, f"{name} + ({code} - {name}).detach()")
    what = f"pass the gradient straight through {'the comparison' if is_gate else f'`{name_of(node)}`'}"
    yield edit(what, *first, splice, *patches_over(fault))


def _with_cast(node: ast.AST) -> ast.AST:
    call = parent(parent(node) or node)
    return call if isinstance(call, ast.Call) and name_of(call) in _CASTS and tree.owner(call) is node else node


def smooth_stand_in(fault: Fault, node: ast.AST) -> Edits:
    soft, mode = tree.operand(node), tree.argument(node, "mode")
    if soft is not None and name_of(node) in ("sign", "sgn"):
        code = f"{tree.spelling(node, 'torch.tanh')}({text(soft)})"
        yield edit("use `tanh`, which is a smooth sign", expressions.replace(node, code), *patches_over(fault))
    if isinstance(mode, ast.Constant) and mode.value == "nearest":
        yield edit("interpolate", expressions.replace(mode, text(mode).replace("nearest", "bilinear")))
    if isinstance(soft, ast.Name) and name_of(node) == "argmax" and (hard := _with_cast(node)) is not node:
        weights = soft.id if name_of(tree.value_of(soft)) == "softmax" else f"{soft.id}.softmax(-1)"
        indices = f"{tree.spelling(node, 'torch.arange')}({soft.id}.size(-1)).to({soft.id})"
        splice = expressions.replace(hard, f"{weights} @ {indices}")
        yield edit("use the expected index in place of the likeliest", splice, *patches_over(fault))


def true_copy(_: Fault, node: ast.AST) -> Edits:
    deepcopy, own = tree.spelling(node, "copy.deepcopy"), tree.statement(node)
    match own:
        case ast.Assign([ast.Attribute(_, "data") as old], new) if node in (old, own):
            yield edit("copy the values", expressions.replace(own, f"{text(old)}.copy_({text(new)})"))
            return
        case ast.Assign([variable], value) if node in (variable, own):
            node = value
    node = node.args[0] if isinstance(node, ast.Call) and name_of(node) == "append" and node.args else node
    if not isinstance(node, ast.expr):
        return
    if isinstance(node, ast.Call) and tree.full_name(node) == "copy.copy":
        yield edit("make a deep copy", expressions.replace(node.func, deepcopy))
    elif name_of(node) in ("data", "detach", "numpy", "cpu"):
        method = "copy" if name_of(node) == "numpy" else "clone"
        yield edit(f"keep a copy of {quoted(node)}", expressions.replace(node, f"{text(node)}.{method}()"))
    else:
        if name_of(node) != "state_dict":
            yield edit(f"keep a copy of {quoted(node)}", expressions.replace(node, f"{atom(node)}.detach().clone()"))
        yield edit(f"keep a copy of {quoted(node)}", expressions.replace(node, f"{deepcopy}({text(node)})"))
