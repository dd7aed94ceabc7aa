"""Learn what each expression of a program is, from one run in which they are all wrapped."""

import ast
import builtins
import sys

import torch
from torch import nn

# These read the frame that they are called from.
FRAME_READERS = ("super", "globals", "locals", "vars", "exec", "eval", "dir")


def instrumented(file):
    class Wrap(ast.NodeTransformer):
        def visit(self, node):
            is_value = isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp | ast.Name | ast.Attribute | ast.Subscript)
            if isinstance(node, ast.JoinedStr | ast.pattern) or getattr(node, "id", "") in FRAME_READERS:
                return node
            span = file.span(node) if is_value and isinstance(getattr(node, "ctx", ast.Load()), ast.Load) else None
            node = self.generic_visit(node)
            return ast.Call(ast.Name("_probe"), [ast.Constant((file.name, span)), node], []) if span else node

    return ast.unparse(Wrap().visit(ast.parse(file.data))).encode()


def install():
    """Returns the facts, by file and span, which fill in as the program runs."""
    facts = {}

    def probe(key, value):
        fact = facts.setdefault(key, {"ran": True})
        if isinstance(value, torch.Tensor) and value.grad_fn is not None:
            if "trains" not in fact:
                fact.update(shape=tuple(value.shape), node=value.grad_fn.name())
                value.register_hook(lambda _: fact.update(trains=True))
        elif isinstance(value, torch.Tensor):
            fact.setdefault("shape", tuple(value.shape))
        elif "type" not in fact:
            fact["type"] = type(value).__name__
            fact["optimizer"] = isinstance(value, torch.optim.Optimizer)
            fact["scheduler"] = isinstance(value, torch.optim.lr_scheduler.LRScheduler)
            fact["twins"] = _twins(value, sys._getframe(1))
        return value

    builtins._probe = probe
    return facts


def _twins(value, frame):
    """The names in scope of other optimizers, or of other networks with the same shapes."""

    def kind(item):
        is_built = isinstance(item, nn.Module) and "_modules" in vars(item)
        if is_built and (shapes := [p.shape for p in item.parameters()]):
            return type(item), shapes
        return isinstance(item, torch.optim.Optimizer)

    if not (own := kind(value)):
        return []
    return [
        name for name, item in (frame.f_globals | frame.f_locals).items() if item is not value and kind(item) == own
    ]
