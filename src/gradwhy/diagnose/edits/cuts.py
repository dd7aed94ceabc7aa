"""Take out what leaves the graph, and what brings the value back without it."""

import ast
import re

from gradwhy.diagnose.edits.fault import Edits, Fault, edit, quoted
from gradwhy.editing import expressions, statements, tree
from gradwhy.editing.expressions import atom
from gradwhy.editing.files import Splice, line_name, parent, text
from gradwhy.text.syntax import name_of

_METHODS = ("detach", "numpy", "item", "tolist", "requires_grad_", "copy")
_FUNCTIONS = ("tensor", "as_tensor", "from_numpy", "Tensor", "FloatTensor", "Variable", "Parameter", "array", "asarray")
_PASSING = ("cpu", "clone", "to", "float")
_IN_TORCH = {"concatenate": "cat", "clip": "clamp", "power": "pow", "expand_dims": "unsqueeze", "dot": "matmul"}
_IN_TORCH |= {"max": "amax", "min": "amin", "fabs": "abs", "absolute": "abs"}


def _inside(node: ast.AST | None) -> ast.expr | None:
    """What it hands on, if it does no more than to leave the graph or to come back."""
    match node:
        case ast.Attribute(value, "data"):
            return value
        case ast.Call(ast.Name("float") | ast.Attribute(_, "new_tensor"), [value, *_]):
            return value
        case ast.Call(_, [value, *_]) if name_of(node) in _FUNCTIONS and tree.full_name(node):
            return value
        case ast.Call(ast.Attribute(value, name)) if name in _METHODS and not tree.full_name(node):
            return value
        case ast.Call(ast.Attribute(value, "cpu")) if name_of(parent(node)) in ("numpy", "tolist", "item"):
            return value
    return None


def _outermost(node: ast.AST) -> ast.AST:
    """The last cut of the chain that it is in."""
    found = node
    for holder in tree.ancestors(node):
        if _inside(holder) is node:
            found = node = holder
        elif isinstance(holder, ast.Call) and name_of(holder) in _PASSING and tree.owner(holder) is node:
            node = holder
    return found


def _stacked(node: ast.AST) -> str:
    stack = tree.spelling(node, "torch.stack")
    if isinstance(node, ast.List) and all(isinstance(each, ast.List) for each in node.elts):
        return f"{stack}([{', '.join(map(_stacked, node.elts))}])"
    items = [*node.elts] if isinstance(node, ast.List) else [node.elt] if isinstance(node, ast.ListComp) else []
    return f"{stack}({expressions.rewritten(node, lambda each: _uncut(each) if each in items else None)})"


def _is_list(node: ast.AST) -> bool:
    return isinstance(tree.value_of(node) or node, ast.List | ast.ListComp)


def _uncut(node: ast.AST) -> str:
    if (inner := _inside(node)) is not None:
        return _stacked(inner) if _is_list(inner) else _uncut(inner)
    if isinstance(node, ast.Call) and name_of(node) in _PASSING and (holder := tree.owner(node)):
        return expressions.rewritten(node, lambda each: _uncut(each) if each is holder else None)
    return text(node)


def patches_over(fault: Fault) -> list[Splice]:
    """`loss.requires_grad = True`, which silenced the error, raises once the loss has a graph."""
    backward = fault.backward
    for each in tree.earlier(backward) if backward else ():
        match each:
            case ast.Assign([ast.Attribute(loss, "requires_grad")]) | ast.Expr(
                ast.Call(ast.Attribute(loss, "requires_grad_"))
            ):
                if tree.same(loss, tree.owner(backward)):
                    return [statements.remove(each)]
    return []


def remove_cut(fault: Fault, node: ast.AST) -> Edits:
    if _inside(cut := _outermost(node)) is None:
        return
    own, over = expressions.replace(cut, _uncut(cut)), patches_over(fault)
    what = "stack the tensors" if "stack(" in own.text and "stack(" not in text(cut) else f"take out {_names(cut)}"
    later = [each for each in map(_outermost, fault.related) if _inside(each) and not _is_rival(fault, each)]
    if later:
        returns = [expressions.replace(each, _uncut(each)) for each in later]
        yield edit(f"{what}, and {_names(later[0])} on {line_name(later[0])}", own, *returns, *over)
    yield edit(what, own, *over)
    variable = tree.target(cut) if name_of(cut) == "detach" and parent(cut) is tree.statement(cut) else None
    uses = [each for after in tree.later(cut) for each in tree.find(after, ast.Name) if tree.same(each, variable)]
    if len(uses) > 1:  # as a GAN's fakes, which are meant to be cut off for one of two losses
        cut_there = expressions.replace(uses[0], f"{uses[0].id}.detach()")
        yield edit(f"detach `{uses[0].id}` on {line_name(uses[0])} alone", own, cut_there)


def _is_rival(fault: Fault, node: ast.AST) -> bool:
    rivals = (fault.at(blocker.rival) for p in fault.parameters for blocker in p.blockers if blocker.rival)
    return any(rival is not None and _outermost(rival) is node for rival in rivals)


def _names(cut: ast.AST) -> str:
    names, node = [], cut
    while (inner := _inside(node)) is not None or (name_of(node) in _PASSING and (inner := tree.owner(node))):
        names += [f"`{name_of(node)}`"] * (name_of(node) not in _PASSING)
        node = inner
    return " and ".join(filter(None, [", ".join(names[:0:-1]), names[0]]))


def through_numpy(fault: Fault, node: ast.AST) -> Edits:
    """The lines between the exit and the return are put into torch's words."""
    cut, arrays, splices, translated = _outermost(node), set[str](), [], []

    def is_array(each: ast.AST) -> bool:
        return cut in ast.walk(each) or bool(tree.reads(each) & arrays)

    def in_torch(each: ast.AST) -> str | None:
        if each is cut:
            return _uncut(cut)
        if not isinstance(each, ast.Call) or not is_array(each):
            return None
        if (inner := _inside(each)) is not None:
            code = expressions.rewritten(inner, in_torch)
            return f"{tree.spelling(each, 'torch.stack')}({code})" if _is_list(inner) else code
        if name_of(each) == "astype" and (holder := tree.owner(each)) and "float32" in text(each):
            return expressions.rewritten(holder, in_torch)
        library, _, name = tree.full_name(each).partition(".")
        if library in ("numpy", "math") and not name.startswith("random"):
            translated.append(function := tree.spelling(each, f"torch.{_IN_TORCH.get(name, name)}"))
            code = expressions.rewritten(
                each, lambda part: function if part is each.func else None if part is each else in_torch(part)
            )
            return re.sub(r"\bkeepdims=", "keepdim=", re.sub(r"\baxis=", "dim=", code))
        return None

    own, came_back = tree.statement(cut), False
    following = [each for each in tree.find(tree.scope(cut), ast.stmt) if tree.is_before(own, each)]
    for each in (each for each in (own, *following) if not hasattr(each, "body") and is_array(each)):
        splices += (
            [expressions.replace(each, code)] if (code := expressions.rewritten(each, in_torch)) != text(each) else []
        )
        if came_back := any(tree.statement(mark) is each for mark in fault.related):
            break
        arrays |= tree.writes(each) | {name_of(tree.owner(call)) for call in tree.calls(each, "append")}
    elsewhere = [each for each in map(_outermost, fault.related) if _inside(each) and not came_back]
    splices += [expressions.replace(each, _uncut(each)) for each in elsewhere]
    if _inside(cut) is not None and (translated or "numpy" in text(cut)) and (translated or len(splices) > 1):
        yield edit("do this with torch ops, which keep the graph", *splices, *patches_over(fault))


def torch_for_math(_: Fault, node: ast.AST) -> Edits:
    library, dot, name = tree.full_name(node).partition(".")
    if isinstance(node, ast.Call) and library in ("math", "numpy") and name not in _FUNCTIONS and dot:
        function = tree.spelling(node, f"torch.{_IN_TORCH.get(name, name)}")
        yield edit(f"use `{function}`", expressions.replace(node.func, function))


def call_the_model(fault: Fault, node: ast.AST) -> Edits:
    """In place of a method that is made for inference, and whose result is made a tensor again."""
    for again in (each for each in map(_outermost, (*fault.related, node)) if _inside(each)):
        inner: ast.AST = again
        while (deeper := _inside(inner)) is not None:
            inner = deeper
        call = tree.value_of(inner) or inner
        if isinstance(call, ast.Call) and call.args and (model := tree.owner(call)) and not tree.full_name(call):
            if text(model) == "self":
                continue
            uses = [each for each in tree.find(tree.scope(inner), ast.Name) if tree.same(each, inner)]
            unread = [statements.remove(call)] if call is not inner and len(uses) == 2 else []
            what = f"call {quoted(model, 'the model')} itself, in place of its `{name_of(call)}`"
            yield edit(what, expressions.replace(again, f"{text(model)}({text(call.args[0])})"), *unread)


def keep_graph(fault: Fault, node: ast.AST) -> Edits:
    """Calls that have a form with a graph."""
    if not isinstance(node, ast.Call):
        return
    if tree.full_name(node) == "torch.autograd.grad":
        retained = next((each for each in node.keywords if each.arg == "retain_graph"), None)
        wanted = "create_graph=True"
        if retained and not tree.argument(node, "create_graph"):
            yield edit(f"pass `{wanted}`", expressions.replace(retained, wanted))
        else:
            yield edit(f"pass `{wanted}`", expressions.set_keyword(node, "create_graph", "True"))
    if name_of(node) == "checkpoint":
        yield edit("pass `use_reentrant=False`", expressions.set_keyword(node, "use_reentrant", "False"))
    yield from live_parameters(fault, node)


def live_parameters(_: Fault, node: ast.AST) -> Edits:
    """`state_dict` hands out views that have no graph."""
    sources = [node, *(loop.iter for loop in tree.loops(node) if isinstance(loop, ast.For))]
    for state in (call for source in sources for call in tree.calls(source, "state_dict")):
        reader = tree.around(parent(state) or state, ast.Call)
        if reader and tree.owner(reader) is state and (model := tree.owner(state)):
            if name := {"values": "parameters", "items": "named_parameters"}.get(name_of(reader)):
                yield edit(f"use `{name}()`", expressions.replace(reader, f"{atom(model)}.{name}()"))
