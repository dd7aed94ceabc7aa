"""Edits for `rules/gradient.py`: a gradient that is zero, tiny or NaN."""

import ast

from gradwhy.diagnose.edits.fault import Edit, Edits, Fault, edit, quoted
from gradwhy.editing import expressions, tree, values
from gradwhy.editing.expressions import atom
from gradwhy.editing.files import Splice, text
from gradwhy.text.syntax import name_of

_FUNCTIONAL = "torch.nn.functional"


def _swapped(node: ast.AST, function: str, layer: str) -> Splice | None:
    """Another activation, whether this is a function's call or that of a layer."""
    built = tree.value_of(node.func) if isinstance(node, ast.Call) else None
    for each in (built, node):
        if isinstance(each, ast.Call) and tree.full_name(each).startswith("torch.nn.") and name_of(each)[0].isupper():
            return expressions.replace(each, f"{tree.spelling(each, f'torch.nn.{layer}')}()")
    given = tree.operand(node)
    name = tree.spelling(node, f"{_FUNCTIONAL}.{function}")
    return expressions.replace(node, f"{name}({text(given)})") if given else None


def revive_relu(fault: Fault, node: ast.AST) -> Edits:
    """On a last layer, the result must stay above 0."""
    if any(blocker.op == "relu" for p in fault.parameters for blocker in p.blockers):
        forms = [("softplus", "Softplus"), ("leaky_relu", "LeakyReLU")]
        criteria = (each for objective in (fault.evidence.objectives or {}).values() for each in objective.criteria)
        is_last = any(each.head and each.head.site == fault.finding.site for each in criteria)
        for function, layer in forms[:: 1 if is_last else -1]:
            if splice := _swapped(node, function, layer):
                yield edit(f"use `{function}`, which has a slope below 0 too", splice)


def _randomised(node: ast.AST | None) -> Splice | None:
    if node and name_of(node) == "zeros_" and isinstance(node, ast.Call) and node.args:
        return expressions.replace(
            node, f"{tree.spelling(node, 'torch.nn.init.normal_')}({text(node.args[0])}, std=0.1)"
        )
    for zeros in tree.calls(node, "zeros", "zeros_like") if node else ():
        given = [text(each) for each in (*zeros.args, *zeros.keywords) if getattr(each, "arg", "") != "requires_grad"]
        function = tree.spelling(zeros, f"torch.{name_of(zeros).replace('zeros', 'randn')}")
        code = f"0.1 * {function}({', '.join(given)})"
        return expressions.replace(
            zeros, f"({code}).requires_grad_()" if tree.argument(zeros, "requires_grad") else code
        )
    return None


def random_start(fault: Fault, _: ast.AST) -> Edits:
    """The first factor alone, if that will do: their product then still starts at 0."""
    places = dict.fromkeys(p.zeroed_at or p.built for p in sorted(fault.parameters, key=lambda p: p.id))
    splices = list(filter(None, (_randomised(fault.at(site)) for site in places)))
    for chosen in [splices[:1], splices] if splices else []:
        yield edit("start from small random values", *chosen)


def start_inside(fault: Fault, node: ast.AST) -> Edits:
    """A single number that starts beyond a bound."""
    built = fault.at(fault.parameters[0].built) if len(fault.parameters) == 1 else None
    given = [tree.argument(call, "data", 0) for call in tree.calls(built, "tensor")] if built else []
    if name_of(node) not in ("clamp", "clip") or not given or (start := values.literal(given[0])) is None:
        return
    first = int(bool(tree.full_name(node)))
    bounds = (values.literal(tree.argument(node, name, first + place)) for place, name in enumerate(("min", "max")))
    low, high = map(values.number, bounds)
    if low is not None and high is not None:
        inside = low + (high - low) * (0.05 if (values.number(start) or 0) <= low else 0.95)
        code = str(float(f"{inside:.2g}"))
        yield edit(f"start it inside its bounds, at {code}", expressions.replace(start, code))


def other_axis(_: Fault, node: ast.AST) -> Edits:
    """For a softmax over one element, or over the batch."""
    call = (tree.value_of(node.func) or node) if isinstance(node, ast.Call) else node
    if isinstance(call, ast.Call) and "softmax" in name_of(call).lower():
        position = int(bool(tree.full_name(call)) and name_of(call).islower())
        if (axis := tree.argument(call, "dim", position)) is not None:
            for other in (each for each in ("1", "-1") if each != text(axis)):
                yield edit(f"take the softmax over axis {other}", expressions.replace(axis, other))


def let_gradient_through(_: Fault, node: ast.AST) -> Edits:
    """In a deep stack of saturating layers."""
    if name_of(node) not in ("sigmoid", "tanh", "Sigmoid", "Tanh"):
        return
    if splice := _swapped(node, "relu", "ReLU"):
        yield edit("use `relu`", splice)
    variable, own = tree.target(node), tree.statement(node)
    if isinstance(own, ast.Assign) and own.value is node and variable and text(variable) in tree.reads(node):
        for function in dict.fromkeys([name_of(node), "tanh"]):
            code = f"{text(variable)} + {text(node).replace(name_of(node), function, 1)}"
            yield edit(f"add a residual connection around `{function}`", expressions.replace(node, code))


def safe_form(fault: Fault, node: ast.AST) -> Edits:
    given = tree.operand(node)
    match node:
        case ast.Call() if given and name_of(node) == "log" and (exact := _log_of_squashed(node, given)):
            yield exact
        case ast.BinOp(_, ast.Div(), divisor):
            yield edit("keep the divisor above 0", expressions.replace(divisor, f"{text(divisor)} + 1e-8"))
        case ast.BinOp(base, ast.Pow()):
            yield edit("keep the base above 0", expressions.replace(base, f"{atom(base)}.clamp(min=1e-8)"))
    if given and name_of(node) in ("log", "log2", "log10", "sqrt", "rsqrt", "pow"):
        for form in (f"{text(given)} + 1e-8", f"{atom(given)}.clamp(min=1e-8)"):
            yield edit(f"keep the input of `{name_of(node)}` above 0", expressions.replace(given, form))
    if given and name_of(node) in ("acos", "asin", "arccos", "arcsin", "atanh"):
        code = f"{atom(given)}.clamp(-1 + 1e-6, 1 - 1e-6)"
        yield edit(f"keep the input of `{name_of(node)}` between -1 and 1", expressions.replace(given, code))
    if "softmax" in name_of(node):
        masks = [each for root in (*fault.related, tree.scope(node)) for each in tree.find(root, ast.expr)]
        for mask in [each for each in masks if _is_minus_infinity(each)][:1]:
            yield edit(f"mask with -1e9, not {quoted(mask)}", expressions.replace(mask, "-1e9"))


def _is_minus_infinity(node: ast.expr) -> bool:
    forms = ("float('-inf')", "-float('inf')", "-math.inf", "-torch.inf", "-np.inf")
    return isinstance(node, ast.UnaryOp | ast.Call) and ast.unparse(node) in forms


def _log_of_squashed(log: ast.AST, given: ast.expr) -> Edit | None:
    """`logsigmoid` is exact where the sigmoid has rounded to 0 or 1."""
    match given:
        case ast.BinOp(ast.Constant(1), ast.Sub(), probability):
            sign = "-"
        case _:
            probability, sign = given, ""
    made = tree.value_of(probability) or probability
    if name_of(made) != "sigmoid" or not isinstance(scores := tree.operand(made), ast.Name):
        return None
    code = f"{tree.spelling(log, f'{_FUNCTIONAL}.logsigmoid')}({sign}{scores.id})"
    return edit("take the logarithm with `logsigmoid`", expressions.replace(log, code))
