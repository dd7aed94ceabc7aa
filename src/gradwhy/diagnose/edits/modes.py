"""Edits for `rules/modes.py`, `rules/batches.py` and `rules/loads.py`: the state in which a loop finds things."""

import ast

from gradwhy.diagnose.edits import loops
from gradwhy.diagnose.edits.fault import Edits, Fault, edit, quoted
from gradwhy.editing import expressions, statements, tree
from gradwhy.editing.expressions import atom
from gradwhy.editing.files import file_of, parent, text
from gradwhy.text.syntax import name_of


def back_to_training(fault: Fault, switch: ast.AST) -> Edits:
    model, backward = tree.owner(switch), fault.backward
    if model is None:
        return
    for loop in tree.loops(backward)[:1] if backward else ():
        if switch not in ast.walk(loop) and (name := fault.name_near(loop, text(model))):
            yield edit(f"call `{name}.train()` before each epoch", statements.before(loop, f"{name}.train()"))
    code, last = f"{text(model)}.train()", tree.block(loops.outside_with(switch))[-1]
    if isinstance(last, ast.Return):
        if not (last.value and tree.reads(last.value) & tree.reads(model) and tree.find(last, ast.Call)):
            yield edit(f"call `{code}` after the validation", statements.before(last, code))
    else:
        yield edit(f"call `{code}` after the validation", statements.after(last, code))


def follow_the_mode(_: Fault, node: ast.AST) -> Edits:
    if isinstance(node, ast.Call) and "dropout" in tree.full_name(node) and "self" in tree.writes(tree.scope(node)):
        yield edit("pass `training=self.training`", expressions.set_keyword(node, "training", "self.training"))


def evaluate_in_eval_mode(fault: Fault, node: ast.AST) -> Edits:
    """If training does not switch back by itself, that is the next finding."""
    if not isinstance(node, ast.Call) or tree.full_name(node):
        return
    training = set(tree.ancestors(fault.backward)) if fault.backward else set()
    own = [each for each in tree.ancestors(node) if isinstance(each, ast.stmt) and each not in training]
    own = [each for each in own if tree.scope(each) is tree.scope(node) and not isinstance(each, ast.FunctionDef)]
    first = next((each for each in reversed(own) if not isinstance(each, ast.If)), None)
    if first is not None:
        code = f"{text(node.func)}.eval()"
        yield edit(f"call `{code}` before the validation", statements.before(first, code))


def seed_once(fault: Fault, node: ast.AST) -> Edits:
    if "seed" not in name_of(node):
        return
    own, function = tree.statement(node), tree.scope(node)
    is_training = fault.backward is not None and tree.scope(fault.backward) is function
    if tree.full_name(node) == "torch.manual_seed" and tree.later(own) and not is_training:
        header = f"with {tree.spelling(node, 'torch.random.fork_rng')}():"
        last = tree.later(own)[-1]
        yield edit("keep this seed from training's random numbers", statements.enclose(own, last, header))
    seeds = (call for call in tree.calls(file_of(node).tree, name_of(node)) if call is not node)
    if any(not tree.loops(call) for call in seeds):
        yield edit(f"leave out {quoted(own)}", statements.remove(own))
    yield from loops.hoist(fault, node)


def go_through_loader(_: Fault, node: ast.AST) -> Edits:
    for start in tree.calls(tree.statement(node), "iter"):
        if tree.loops(start) and name_of(parent(start)) == "next" and start.args:
            name, loader = tree.new_name(start, "batches"), text(start.args[0])
            code = f"{name} = (batch for _ in {tree.spelling(start, 'itertools.count')}() for batch in {loader})"
            what = f"go through all of `{loader}`, over and over"
            yield edit(what, statements.before(tree.loops(start)[-1], code), expressions.replace(start, name))


def set_epoch(fault: Fault, node: ast.AST) -> Edits:
    loaders, inner = fault.evidence.loaders, tree.around(node, ast.For)
    outer = tree.loops(inner)[:1] if inner and any(each.sampler == "DistributedSampler" for each in loaders) else []
    for loop in (each for each in outer if isinstance(each, ast.For)):
        if inner:
            code = f"{atom(tree.operand(inner.iter) or inner.iter)}.sampler.set_epoch({text(loop.target)})"
            yield edit("tell the sampler each epoch's number", statements.before(inner, code))


def fit_the_keys(fault: Fault, node: ast.AST) -> Edits:
    loads, state = fault.evidence.loads, tree.argument(node, "state_dict", 0)
    load = next((each for each in loads.mismatches if each.site == fault.finding.site), None) if loads else None
    if load is None or state is None or name_of(node) != "load_state_dict":
        return
    if load.inside:
        yield edit(
            f"load the checkpoint's `{load.inside}`",
            expressions.replace(state, f"{atom(state)}[{_string(node, load.inside)}]"),
        )
    elif (renaming := load.renaming) is not None:
        key = f"k.removeprefix({_string(node, renaming.old)})" if renaming.old else "k"
        key = f"{_string(node, renaming.new)} + {key}" if renaming.new else key
        code = f"{{{key}: v for k, v in {atom(state)}.items()}}"
        yield edit("give the keys the model's prefix", expressions.replace(state, code))


def _string(near: ast.AST, value: str) -> str:
    """In the quotes that the file uses most."""
    code, source = repr(value), file_of(near).text
    return (
        code.replace("'", '"')
        if source.count('"') >= source.count("'") and code.count("'") == 2 and '"' not in code
        else code
    )


def initialise_first(fault: Fault, node: ast.AST) -> Edits:
    loads = fault.evidence.loads
    for reset in (each for each in loads.resets if each.site == fault.finding.site) if loads else ():
        pair = tree.side_by_side(node, loaded) if (loaded := fault.at(reset.loaded_at)) else None
        if pair is not None:
            yield edit("initialise before the load", *statements.move_before(*pair))
            yield edit("load after the initialisation", *statements.move_after(pair[1], pair[0]))
