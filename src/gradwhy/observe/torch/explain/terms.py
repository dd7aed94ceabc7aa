"""Find what a loss adds up, and call each term what the user's source calls it."""

import ast
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from gradwhy.evidence import Site
from gradwhy.observe.explain.tables import Label, describe_reduction, source_order
from gradwhy.observe.source import lookup, names, sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import private
from gradwhy.observe.torch.explain import replay
from gradwhy.observe.torch.explain.origins import Origin, Origins
from gradwhy.observe.torch.explain.replay import Edge, Seed

_SUMS = ("AddBackward", "SubBackward")
_GATHERS = ("StackBackward", "CatBackward")
_REDUCTIONS = {"MeanBackward": "mean", "SumBackward": "sum"}
_SCALINGS = ("MulBackward", "DivBackward")
_RESHAPES = ("NegBackward", "ViewBackward", "UnsafeViewBackward", "SqueezeBackward", "UnsqueezeBackward")
_CASTS = ("ToCopyBackward", "CloneBackward", "AliasBackward", "ExpandBackward")
MAX_GATHERED = 64  # more than that is a batch, not a list of terms


class Term(NamedTuple):
    label: str
    site: Site | None
    seed: Seed | None  # None for a term that has no graph
    reduction: str


class _Branch(NamedTuple):
    edge: Edge | None
    gradient: Tensor | None
    label: Label | None
    adder: CallStack
    reduction: str = ""


def split(seed: Seed, origins: Origins, where: CallStack) -> Iterator[Term]:
    """In source order."""
    count = seed[1].numel()
    summed = describe_reduction("sum", count, " by the gradient passed to backward") if count > 1 else ""
    waiting = [_Branch(*seed, None, where, summed)]
    while waiting:
        branch = waiting.pop()
        if branch.edge is None or branch.gradient is None:
            yield Term(*(branch.label or ("a constant", None)), None, "")
            continue
        chain = _linear_chain(branch.edge[0], origins)
        reduction = branch.reduction or next(filter(None, map(_reduction, chain)), "")
        if not _adds_terms(chain[-1], origins):
            label = branch.label or _own_label(branch.edge[0], origins, branch.adder)
            yield Term(*label, (branch.edge, branch.gradient), reduction)
            continue
        edge, arriving = branch.edge, branch.gradient
        for node in chain[:-1]:
            edge, arriving = next(seed for seed in _sent(node, edge, arriving) if seed[0][0] is not None)
        gathers = chain[-1].name().startswith(_GATHERS)
        inherited = "" if gathers and _terms_are_scalars(chain[-1]) else reduction
        waiting += reversed(_operands(chain[-1], _sent(chain[-1], edge, arriving), origins, inherited))


def _sent(node: Any, edge: Edge, gradient: Tensor) -> list[tuple[Edge, Any]]:
    return list(zip(node.next_functions, replay.run(node, {edge[1]: gradient}), strict=True))


def _children(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def _linear_chain(node: Any, origins: Origins) -> list[Any]:
    """From a node down through factors, means and casts, to the first node that is none of these."""
    chain = [node]
    while len(children := _children(node)) == 1 and not _adds_terms(node, origins):
        name = node.name()
        divides_by_it = name.startswith("DivBackward") and node.next_functions[0][0] is None
        if divides_by_it or not name.startswith((*_SUMS, *_REDUCTIONS, *_SCALINGS, *_RESHAPES, *_CASTS)):
            break
        chain.append(node := children[0])
    return chain


def _size(edge: Edge) -> int:
    return math.prod(private.input_layouts(edge[0])[edge[1]][0])


def _terms_are_scalars(node: Any) -> bool:
    return all(_size(edge) == 1 for edge in node.next_functions if edge[0] is not None)


def _adds_terms(node: Any, origins: Origins) -> bool:
    name, origin = node.name(), origins.of(node)
    if name.startswith(_GATHERS):
        return _terms_are_scalars(node) or len(node.next_functions) <= MAX_GATHERED
    if not name.startswith(_SUMS) or (origin is not None and origin.name not in ("add", "sub")):
        return False
    if len(_children(node)) == 2:
        return True
    is_offset = any(isinstance(side, ast.Constant) for side, _ in _sides(origin))
    return _size((node, 0)) == 1 and not is_offset  # a term with no graph, or the start of a running sum


def _operands(node: Any, sent: list[tuple[Edge, Any]], origins: Origins, reduction: str) -> list[_Branch]:
    origin = origins.of(node)
    adder = origin.where if origin else CallStack([])
    places = [site for _, site in _sides(origin)] if node.name().startswith(_SUMS) else []
    labels: list[Label | None] = [(place.text, place) for place in places] or [None] * max(len(sent), 2)
    if places and origin and origin.tensors < 2 and _number_is_first(origin, places, node, origins):
        labels.reverse()  # `number + tensor` runs as `tensor + number`, so the order says nothing
    if node.name().startswith(_SUMS) and len(sent) == 1:
        sent.append(((None, 0), None))
    branches = [
        _Branch(edge if edge[0] is not None else None, gradient, label, adder, reduction)
        for (edge, gradient), label in zip(sent, labels, strict=False)
        if edge[0] is not None or (origin and (origin.constant or node.name().startswith(_GATHERS)))
    ]
    return sorted(branches, key=lambda branch: source_order(branch.label[1] if branch.label else None))


def _number_is_first(origin: Origin, places: list[Site], node: Any, origins: Origins) -> bool:
    """A running sum starts as 0; and `.item()` or `float()` shows which side is the number."""
    if not origin.constant:
        return True
    own = _own_label(_children(node)[0], origins, origin.where)[0]
    return own == places[1].text or (own != places[0].text and any(w in places[0].text for w in (".item()", "float(")))


def _sides(origin: Origin | None) -> list[tuple[ast.expr, Site]]:
    return lookup.operands(origin.where.stack[0]) if origin and origin.where.stack and not origin.where.library else []


def _own_label(node: Any, origins: Origins, user: CallStack) -> Label:
    """The variable that a value was put in, or the expression that made it, as seen from the function that uses it."""
    origin = origins.of(node)
    if origin is None or not origin.where.stack:
        site = origin.where.site() if origin else None
        return (site.text if site else node.name().partition("Backward")[0].rpartition(":")[2]), site
    functions = {id(code) for code, _ in user.stack}
    stack = origin.where.stack
    shared = (at for at in stack if id(at[0]) in functions or at[0].co_name in ("<genexpr>", "<listcomp>"))
    position = next(shared, stack[0])
    if position in user.stack and position != stack[0]:
        position = stack[stack.index(position) - 1]
    site = sites.resolve(position)
    return names.value_name(site), site


def _reduction(node: Any) -> str:
    name = node.name()
    kind = next((kind for prefix, kind in _REDUCTIONS.items() if name.startswith(prefix)), None)
    kind = kind or {1: "mean", 2: "sum"}.get(private.saved_reduction(node))
    edge = next((edge for edge in node.next_functions if edge[0] is not None), None)
    if kind is None or edge is None:
        return ""
    shape = private.input_layouts(edge[0])[edge[1]][0]
    count = math.prod(shape) // (shape[1] if name.startswith("NllLoss") and len(shape) > 1 else 1)
    near = [edge[0]]
    while len(near) < 4 and len(children := _children(near[-1])) == 1:
        near += children
    of_a_weight = any(hasattr(other, "variable") and tuple(other.variable.shape) == shape for other in near)
    return describe_reduction(kind, count) if count > 1 and not of_a_weight else ""  # a penalty has no batch
