"""The faults that are planted. Each function yields the mutants of one file."""

import ast
import itertools

from source import TORCH, name_of

INERT = "inert-loss-term "
# Each place on the forward path gets one of these, in turn.
CUTS = [
    ("detach", "({}).detach()", "graph-cut"),
    ("no_grad", "", "grad-disabled"),
    ("numpy", TORCH + ".from_numpy(({}).detach().numpy().copy())", "graph-cut"),
    ("sign", "({}).sign()", "zero-gradient"),
    ("detach", "({}).detach()", "graph-cut"),
    ("no_grad", "", "grad-disabled"),
    ("data", "({}).data", "graph-cut"),
    ("new tensor", TORCH + ".tensor({})", "graph-cut"),
]
ACTIVATIONS = ("relu", "gelu", "elu", "leaky_relu", "silu")
ACTIVATION_LAYERS = ("ReLU", "GELU", "Tanh", "LeakyReLU", "SiLU", "ELU")
LOSS_NODES = ("NllLoss", "MseLoss", "SmoothL1Loss", "BinaryCrossEntropy")


def cuts(file):
    statements = [s for s in file.nodes(ast.Assign, ast.AugAssign, ast.Return) if s.value]
    places = [(s, value) for s in statements for value in getattr(s.value, "elts", [s.value])]
    places = [(s, value) for s, value in places if file.fact(value).get("trains")]
    for (statement, value), (kind, form, code) in zip(places, itertools.cycle(CUTS)):
        if form:
            yield file.mutant(kind, {value: form.format(file.text(value))}, INERT + code, may_be_valid="cut")
        elif not isinstance(value, ast.Name):
            edit = {statement: f"with {TORCH}.no_grad(): {file.text(statement)}"}
            yield file.mutant(kind, edit, INERT + code, may_be_valid="cut")


def draws(file):
    codes = INERT + "non-differentiable zero-gradient graph-cut"
    for call in file.calls("rsample"):
        yield file.mutant("sample", {call.func: f"{file.text(call.func.value)}.sample"}, codes)
    for node in file.nodes(ast.BinOp):
        match node:
            case ast.BinOp(mean, ast.Add(), ast.BinOp(first, ast.Mult(), second)) if file.fact(mean).get("trains"):
                spread = [side for side in (first, second) if file.fact(side).get("trains")]
                if len(spread) == 1 and "randn" in file.text(file.around(node, ast.FunctionDef, ast.For)):
                    draw = f"{TORCH}.normal({file.text(mean)}, {file.text(spread[0])})"
                    yield file.mutant("sample", {node: draw}, codes)


def _methods(file, name, kind=None):
    found = (call for call in file.calls(name) if isinstance(call.func, ast.Attribute))
    found = (call for call in found if isinstance(file.parents[call], ast.Expr))
    return [call for call in found if kind is None or file.fact(call.func.value).get(kind)]


def _builders(file, owner=None, kind="optimizer"):
    found = [s for s in file.nodes(ast.Assign) if isinstance(s.value, ast.Call) and file.fact(s.value).get(kind)]
    return [s for s in found if owner is None or name_of(s.targets[0]) == name_of(owner)]


def _next(calls, node, same_owner=False):
    later = (call for call in calls if call.lineno > node.lineno)
    return [call for call in later if not same_owner or name_of(call.func.value) == name_of(node.func.value)][:1]


def steps(file):
    """A line that is gone cannot be named, so the lines on which it depends count."""
    backwards, all_steps = _methods(file, "backward"), _methods(file, "step", "optimizer")
    for step in all_steps:
        owner = step.func.value
        near = [call for call in backwards if call.lineno < step.lineno][-1:] + _builders(file, owner)
        yield file.mutant("dropped step", {step: "pass"}, "step-missing", near)
        early = f"{file.text(owner)}.zero_grad(); {file.text(step)}"
        yield file.mutant("cleared before the step", {step: early}, "grad-cleared")
        for other in file.fact(owner)["twins"][:1]:
            yield file.mutant("wrong optimizer stepped", {owner: other}, "step-missing backward-missing", near)
    for call in backwards:
        if (step := _next(all_steps, call)) and sum(_next(all_steps, other) == step for other in backwards) == 1:
            yield file.mutant("dropped backward", {call: "pass"}, "backward-missing", step)
        if file.fact(call.func.value).get("node", "").startswith(LOSS_NODES):
            yield file.mutant("flipped sign", {call.func.value: f"(-{file.text(call.func.value)})"}, "loss-rising")
    for call in _methods(file, "zero_grad"):
        owner = call.func.value
        step = _next(all_steps, call, same_owner=True) or _next(all_steps, call) or all_steps[-1:]
        near = step + _next(backwards, call)
        yield file.mutant("dropped clearing", {call: "pass"}, "grad-accumulating", near)
        yield file.mutant("seed in the loop", {call: f"{TORCH}.manual_seed(0); {file.text(call)}"}, "repeated-data")
        for built in _builders(file, owner)[:1]:
            again = f"{ast.unparse(built)}; {file.text(call)}"
            yield file.mutant("optimizer in the loop", {call: again}, "optimizer-recreated")
    for call in _methods(file, "clip_grad_norm_"):
        for step in _next(all_steps, call):
            edits = {call: "pass", step: f"{file.text(step)}; {ast.unparse(call)}"}
            yield file.mutant("clipped after the step", edits, "clipping-ineffective")
    for call in _methods(file, "step", "scheduler"):
        near = _builders(file, call.func.value, "scheduler")
        yield file.mutant("dropped scheduler step", {call: "pass"}, "schedule-misused", near)


def optimizers(file):
    for built in _builders(file):
        for rate in (keyword.value for keyword in built.value.keywords if keyword.arg == "lr"):
            yield file.mutant("rate of 0", {rate: "0.0"}, "zero-learning-rate")
        for call in ast.walk(built.value):
            if isinstance(call, ast.Call) and name_of(call) == "parameters":
                yield file.mutant("parameters left out", {call: f"list({file.text(call)})[2:]"}, "not-in-optimizer")
                for twin in file.fact(call.func.value).get("twins", [])[-1:]:
                    yield file.mutant("twin in the optimizer", {call.func.value: twin}, "not-in-optimizer")


def networks(file):
    for call in file.nodes(ast.Call):
        owner = call.func if file.fact(call.func).get("twins") else getattr(call.func, "value", None)
        is_used = file.fact(call).get("trains") or isinstance(file.parents[call], ast.Assign)
        if getattr(owner, "id", "self") != "self" and is_used and not file.fact(owner).get("optimizer"):
            twins = file.fact(owner).get("twins", [])
            for twin in sorted(twins, key=lambda name: owner.id not in name)[:1]:
                codes = INERT + "unused-parameter not-in-optimizer"
                yield file.mutant("twin in the loss", {owner: twin}, codes, may_be_valid="cut")
    for call in file.calls("ModuleList"):
        yield file.mutant("plain list", {call.func: "list"}, "unregistered-parameter")
    for call in file.calls("Parameter"):
        if call.args and isinstance(getattr(file.parents[call], "targets", [None])[0], ast.Attribute):
            edit = {call: f"({file.text(call.args[0])}).requires_grad_()"}
            yield file.mutant("plain tensor", edit, "unregistered-parameter")


def activations(file):
    for call in file.calls(*ACTIVATIONS):
        statement = file.parents[call]
        if file.fact(call).get("trains") and call.args:
            if isinstance(statement, ast.Assign) and isinstance(name := statement.targets[0], ast.Name):
                edit = {call: f"{file.text(call.args[0])}; {file.text(call.func)}({name.id})"}
                yield file.mutant("activation's result dropped", edit, "no-nonlinearity")
            else:
                edit, near = {call: f"({file.text(call.args[0])})"}, [file.around(call, ast.FunctionDef, ast.stmt)]
                yield file.mutant("activation removed", edit, "no-nonlinearity", near, "activation")
    for call in file.calls(*ACTIVATION_LAYERS)[:1]:
        edit, near = {call: f"{TORCH}.nn.Identity()"}, [file.around(call, ast.ClassDef, ast.stmt)]
        yield file.mutant("activation removed", edit, "no-nonlinearity", near, "activation")


def losses(file):
    for call in file.nodes(ast.Call):
        kind = name_of(call) + file.fact(call.func).get("type", "")
        if not (file.fact(call).get("trains") and len(call.args) >= 2):
            continue
        if kind.startswith("cross_entropy") or kind.endswith("CrossEntropyLoss"):
            edit = {call.args[0]: f"({file.text(call.args[0])}).softmax(1)"}
            yield file.mutant("added softmax", edit, "loss-input-mismatch")
        elif kind.startswith(("mse_loss", "smooth_l1_loss", "l1_loss")) or kind.endswith(("MSELoss", "L1Loss")):
            yield from _reshaped(file, *call.args[:2])
    for node in file.nodes(ast.BinOp):
        if isinstance(node.op, ast.Sub) and isinstance(getattr(file.parents[node], "op", None), ast.Pow):
            yield from _reshaped(file, node.left, node.right)
    for call in file.calls("log_softmax"):
        if file.fact(call).get("trains"):
            edit = {call.func: file.text(call.func).replace("log_softmax", "softmax")}
            yield file.mutant("softmax for log_softmax", edit, "loss-input-mismatch")


def _reshaped(file, *sides):
    targets = [side for side in sides if not file.fact(side).get("trains")]
    shape = file.fact(targets[0]).get("shape", ()) if len(targets) == 1 else ()
    if shape[1:] in ((), (1,)) and shape[:1] > (1,):
        edit = {targets[0]: f"({file.text(targets[0])}).{'squeeze' if shape[1:] else 'unsqueeze'}(-1)"}
        yield file.mutant("squeezed target", edit, "loss-broadcast")


def modes(file):
    evaluations = _methods(file, "eval")
    for call in _methods(file, "train") if evaluations else ():
        yield file.mutant("eval left on", {call: "pass"}, "training-in-eval-mode", evaluations)
    for call in evaluations:
        near = [file.around(call, ast.FunctionDef, ast.For)]
        yield file.mutant("dropped eval", {call: "pass"}, "evaluating-in-train-mode", near)


KINDS = (cuts, draws, steps, optimizers, networks, activations, losses, modes)
