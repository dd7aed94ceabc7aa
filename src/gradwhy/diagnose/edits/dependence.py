"""Edits for `experiments/dependence.py`: what a prediction depends on."""

import ast

from gradwhy.diagnose.edits.fault import Edits, Fault, edit
from gradwhy.editing import expressions, statements, tree
from gradwhy.editing.expressions import atom
from gradwhy.editing.files import text
from gradwhy.text.syntax import name_of

_SEQUENCE_LAYERS = ("LSTM", "GRU", "RNN", "MultiheadAttention", "TransformerEncoderLayer", "TransformerDecoderLayer")


def batch_first(_: Fault, node: ast.AST) -> Edits:
    built = tree.value_of(node.func) if isinstance(node, ast.Call) else None
    layers = tree.calls(built, *_SEQUENCE_LAYERS) if built else []
    for layer in layers or tree.calls(tree.around(node, ast.ClassDef) or node, *_SEQUENCE_LAYERS)[:2]:
        wanted = getattr(tree.argument(layer, "batch_first"), "value", False) is not True
        yield edit(f"pass `batch_first={wanted}`", expressions.set_keyword(layer, "batch_first", str(wanted)))


def move_the_axes(_: Fault, node: ast.AST) -> Edits:
    """A reshape that was meant to swap two axes, or to follow such a swap."""
    if name_of(node) not in ("view", "reshape") or not isinstance(node, ast.Call) or not (given := tree.owner(node)):
        return
    sizes, swapped = ", ".join(map(text, node.args)), f"{atom(given)}.transpose(0, 1)"
    for code in [swapped] * (len(node.args) > 2) + [f"{swapped}.reshape({sizes})"]:
        yield edit("swap the axes with `transpose`", expressions.replace(node, code))


def hide_the_future(_: Fault, node: ast.AST) -> Edits:
    if not isinstance(node, ast.Call | ast.BinOp):
        return
    if isinstance(node, ast.Call) and name_of(node) == "scaled_dot_product_attention":
        yield edit("pass `is_causal=True`", expressions.set_keyword(node, "is_causal", "True"))
    elif isinstance(node, ast.Call) and (built := tree.value_of(node.func)):
        if (
            isinstance(built, ast.Call)
            and node.args
            and (layers := tree.calls(built, *_SEQUENCE_LAYERS[3:5], "TransformerEncoder"))
        ):
            is_first = any(tree.calls(tree.scope(built), *_SEQUENCE_LAYERS)) and "batch_first=True" in text(
                tree.scope(built)
            )
            given = atom(node.args[0])
            mask = f"{tree.spelling(node, 'torch.nn.Transformer')}.generate_square_subsequent_mask"
            keyword = {"MultiheadAttention": "attn_mask", "TransformerEncoder": "mask"}.get(
                name_of(layers[0]), "src_mask"
            )
            name = tree.new_name(node, "future")
            code = f"{name} = {mask}({given}.size({int(is_first)}), device={given}.device)"
            if isinstance(node.args[0], ast.Name):
                yield edit(
                    "mask the later positions",
                    statements.before(node, code),
                    expressions.set_keyword(node, keyword, name),
                )
    for softmax in tree.calls(tree.scope(node), "softmax"):
        if isinstance(scores := tree.operand(softmax), ast.Name):
            future = f"{tree.spelling(node, 'torch.ones_like')}({scores.id}).triu(1).bool()"
            code = f"{scores.id} = {scores.id}.masked_fill({future}, -{tree.spelling(node, 'torch.inf')})"
            yield edit("mask the later positions", statements.before(softmax, code))


def use_the_input(_: Fault, node: ast.AST) -> Edits:
    own, given = tree.statement(node), tree.operand(node)
    if name_of(node).endswith("_like") and isinstance(own, ast.Assign) and given and tree.same(tree.target(own), given):
        yield edit("add the noise to the input", expressions.replace(own.value, f"{text(given)} + {text(own.value)}"))
    for index in tree.find(node.slice, ast.Constant) if isinstance(node, ast.Subscript) else ():
        if index.value == 0:
            yield edit("read the last position", expressions.replace(index, "-1"))
