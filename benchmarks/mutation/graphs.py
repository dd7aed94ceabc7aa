"""The rules by which a mutant is a valid design. They read autograd's graph, and know nothing of gradwhy.

- `cut`: every weight that had a gradient at its optimizer's step still has one, and as many terms still give one.
- `activation`: every backward that went through an activation of the removed kind still goes through one.
"""

import sys
from collections import Counter

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

BACKWARDS = 12  # that are read
SUMS = ("AddBackward", "SubBackward", "StackBackward", "CatBackward")
SCALINGS = ("Mean", "Sum", "Neg", "Mul", "Div", "View", "Squeeze", "Rsub")
FLAT = ("SignBackward", "NormalBackward")
ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "Gelu", "LeakyRelu", "Elu", "Silu")


def _children(node):
    return [] if node.name().startswith(FLAT) else [child for child, _ in node.next_functions if child is not None]


def _below(root):
    seen, waiting = {root}, [root]
    while waiting:
        fresh = set(_children(waiting.pop())) - seen
        seen |= fresh
        waiting += fresh
    return seen


def _terms(loss):
    found, waiting = set(), [loss]
    while waiting:
        children = _children(node := waiting.pop())
        if node.name().startswith(SUMS) or (node.name().startswith(SCALINGS) and len(children) == 1):
            waiting += children
        else:
            found.add(node)
    return found


class Graphs:
    def __init__(self, weights):
        self._weights = weights
        self._backwards = []  # each with its line, its terms' weights, its activations and the weights then stepped
        backward = torch.Tensor.backward

        def reading(loss, *args, **kwargs):
            if len(self._backwards) <= BACKWARDS and loss.grad_fn is not None:
                self._read(loss.grad_fn, sys._getframe(1).f_lineno)
            return backward(loss, *args, **kwargs)

        torch.Tensor.backward = reading
        register_optimizer_step_pre_hook(self._stepping)

    def _read(self, loss, line):
        terms = [{id(node.variable) for node in _below(term) if hasattr(node, "variable")} for term in _terms(loss)]
        names = Counter(node.name().partition("Backward")[0] for node in _below(loss))
        self._backwards.append((line, terms, {name: names[name] for name in ACTIVATIONS}, set()))

    def _stepping(self, optimizer, *_):
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for place, (*_, stepped) in enumerate(reversed(self._backwards)):
            if place and stepped:
                break
            stepped |= held

    def summary(self):
        """By the line of each backward: the weights that it trains, its terms that do so, and its activations."""
        places, found = {id(weight): place for place, weight in enumerate(self._weights)}, {}
        for line, terms, activations, stepped in self._backwards[:BACKWARDS]:
            useful = [own for term in terms if (own := term & (stepped or places.keys()))]
            found.setdefault(line, ({places.get(key) for term in useful for key in term}, len(useful), activations))
        return found


def is_valid_design(rule, original, mutant):
    if not rule or original.keys() - mutant.keys():
        return False
    pairs = [(original[line], mutant[line]) for line in original]
    if rule == "cut":
        return all(old[0] <= new[0] and old[1] <= new[1] for old, new in pairs)
    return all(new[2][name] for old, new in pairs for name, count in old[2].items() if count)
