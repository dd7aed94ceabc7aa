"""Edits for `rules/used.py`: weights that the model does not know, does not use, or does not freeze."""

import ast

from gradwhy.diagnose.edits.fault import Edits, Fault, edit, quoted
from gradwhy.editing import expressions, statements, tree
from gradwhy.editing.files import file_of, line_name, parent, text
from gradwhy.text.syntax import name_of


def register_container(fault: Fault, node: ast.AST) -> Edits:
    first = fault.parameters[0]
    if first.registration != "container":
        return
    holder, _, rest = first.path.partition("[")
    kind = "Module" if "." in rest else "Parameter"
    assignments = tree.find(tree.around(node, ast.ClassDef) or file_of(node).tree, ast.Assign)
    assignments += tree.find(file_of(node).tree, ast.Assign)
    for own in dict.fromkeys(each for each in assignments if isinstance(tree.target(each), ast.Attribute)):
        if name_of(tree.target(own)) == holder.rpartition(".")[2]:
            value = own.value
            is_dict = not rest[:1].isdigit() or isinstance(value, ast.Dict | ast.DictComp)
            container = tree.spelling(own, f"torch.nn.{kind}{'Dict' if is_dict else 'List'}")
            if isinstance(value, ast.Call) and text(value.func) in ("list", "dict") and not value.keywords:
                splice = expressions.replace(value.func, container)
            elif isinstance(value, ast.Tuple):
                splice = expressions.replace(value, f"{container}([{', '.join(map(text, value.elts))}])")
            else:
                splice = expressions.replace(
                    value, f"{container}({'' if text(value) in ('[]', '{}') else text(value)})"
                )
            yield edit(f"hold the layers in `{container}`", splice)


def register_tensor(fault: Fault, node: ast.AST) -> Edits:
    own = tree.statement(node)
    if fault.parameters[0].registration in ("container", "temporary") or not isinstance(own, ast.Assign):
        return

    def bare(each: ast.AST) -> str | None:
        if isinstance(each, ast.Call) and name_of(each) in ("Parameter", "Variable", "requires_grad_"):
            return expressions.rewritten(tree.operand(each) or each.func, bare)
        if (flag := tree.argument(each, "requires_grad")) is not None:
            return expressions.spliced(each, expressions.drop(flag))
        return None

    parameter = tree.spelling(own, "torch.nn.Parameter")
    splice = expressions.replace(own.value, f"{parameter}({expressions.rewritten(own.value, bare)})")
    yield edit(f"make `{parameter}` the outermost call", splice)


def build_in_constructor(fault: Fault, node: ast.AST) -> Edits:
    """A size that `forward` worked out is replaced by the one that it came to."""
    constructor, weight = tree.constructor(node), max(fault.parameters, key=lambda p: len(p.shape))
    if weight.registration != "temporary" or constructor is None or not isinstance(node, ast.Call):
        return
    local = tree.writes(tree.scope(node)) - {"self"}
    sizes = weight.shape[1::-1] if name_of(node).startswith(("Linear", "Conv")) else weight.shape
    known = {each: str(size) for each, size in zip(node.args, sizes, strict=False) if tree.reads(each) & local}
    layer = expressions.rewritten(node, lambda each: known.get(each) if isinstance(each, ast.expr) else None)
    whole: ast.AST = node
    while isinstance(call := parent(parent(whole) or whole), ast.Call) and name_of(call) in ("to", "cuda"):
        whole = call
    own, variable = tree.statement(node), tree.target(node)
    if isinstance(own, ast.Assign) and own.value is whole and variable:
        name = f"self.{name_of(variable)}"
        uses = [each for each in tree.find(tree.scope(node), ast.Name) if tree.same(each, variable)]
        here = [statements.remove(own), *(expressions.replace(each, name) for each in uses if each is not variable)]
    else:
        name = f"self.{tree.new_name(node, name_of(node).lower())}"
        here = [expressions.replace(whole, name)]
    yield edit(f"build `{name}` in `__init__`", statements.after(constructor.body[-1], f"{name} = {layer}"), *here)


def real_freeze(fault: Fault, _: ast.AST) -> Edits:
    """Also for an unfreeze."""
    attempt = next((p.attempt for p in fault.parameters if p.attempt), None)
    node = fault.at(attempt.site) if attempt else None
    match node and tree.statement(node):
        case ast.Assign([ast.Attribute(holder, name) as flag], value) as own if attempt and attempt.target != "alias":
            if attempt.target == "module" or name == "requires_grad_":
                code = f"{text(holder)}.requires_grad_({text(value)})"
                yield edit("call `requires_grad_`", expressions.replace(own, code))
            else:
                yield edit(f"spell `{name}` as `requires_grad`", expressions.rename(flag, "requires_grad"))


def skip_frozen(fault: Fault, node: ast.AST) -> Edits:
    """An optimizer leaves a weight alone only if its gradient is None."""
    for call in tree.calls(file_of(fault.step or node).tree, "zero_grad"):
        if isinstance(flag := tree.argument(call, "set_to_none", 0), ast.Constant) and not flag.value:
            yield edit("let `zero_grad` set the gradients to None", expressions.drop(flag))


def thaw(fault: Fault, node: ast.AST) -> Edits:
    """What was loaded or copied in a frozen state."""
    if isinstance(node, ast.Call) and fault.finding.site and fault.finding.site.library:
        if name_of(node) == "from_pretrained":
            yield edit("load it as trainable", expressions.set_keyword(node, "is_trainable", "True"))
    elif name_of(node) == "deepcopy":
        yield edit("unfreeze the copy", expressions.replace(node, f"{text(node)}.requires_grad_(True)"))


def keep_result(fault: Fault, node: ast.AST) -> Edits:
    """The result of a call that changes nothing in place."""
    dropped = (fault.at(b.site) for p in fault.parameters for b in p.blockers if b.kind == "dropped")
    for call in dict.fromkeys(each for each in (node, *fault.related, *dropped) if each is not None):
        own = tree.statement(call)
        if isinstance(own, ast.Expr) and (given := _subject(own.value)):
            yield edit(f"assign the result to `{given.id}`", expressions.replace(own, f"{given.id} = {text(own)}"))
        elif isinstance(own, ast.Assign):
            yield from _pass_on(own)


def _subject(node: ast.expr | None) -> ast.Name | None:
    while isinstance(node, ast.Call):
        node = tree.operand(node)
    return node if isinstance(node, ast.Name) else None


def _pass_on(own: ast.Assign) -> Edits:
    """The result has a name, and the next line reads the input."""
    result, given = tree.find(own.targets[0], ast.Name)[:1], _subject(own.value)
    if not result or any(result[0].id in tree.reads(each) for each in tree.later(own)):
        return
    if not tree.later(own) and parent(own) is tree.scope(own) and isinstance(parent(own), ast.FunctionDef):
        yield edit("return the result", expressions.replace(own, f"return {text(own.value)}"))
    uses = (each for later in tree.later(own) for each in tree.find(later, ast.Name) if isinstance(each.ctx, ast.Load))
    for use in [each for each in uses if tree.same(each, given)][:2]:
        yield edit(f"use `{result[0].id}` on {line_name(use)}", expressions.replace(use, result[0].id))


def call_each_once(_: Fault, node: ast.AST) -> Edits:
    """A layer is never called, and another of its kind is called twice."""
    own, holder = tree.target(node), tree.around(node, ast.ClassDef)
    if not isinstance(own, ast.Attribute) or holder is None or tree.calls(holder, own.attr):
        return
    for other in tree.find(tree.scope(node), ast.Assign):
        variable, uses = tree.target(other), tree.calls(holder, name_of(tree.target(other)))
        if variable and name_of(other.value) == name_of(node) and len(uses) == 2:
            use = uses[tree.is_before(other, node)]
            what = f"call {quoted(own)} on {line_name(use)}, in place of {quoted(variable)}"
            yield edit(what, expressions.rename(use, own.attr))
