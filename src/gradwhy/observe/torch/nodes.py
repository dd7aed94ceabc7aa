"""The one way to autograd's nodes. Each gets a tag the first time that we meet it, in the dict that torch has for that.

The tag holds a number. Autograd's own numbers start from 0 in every thread, so they cannot tell nodes apart.

The tag also holds the node's children. Torch frees a graph in a loop, unless Python has seen its nodes: those it frees
by recursion, and a few thousand in a row overflow the stack. With the tag, a child is let go last by a Python tuple,
and Python knows how to free nested tuples of any depth.
"""

import itertools
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwhy.observe.torch import private
from gradwhy.observe.walk import reachable
from gradwhy.observe.weak import WeakIdMap

Node = Any

_TAG, _STANDS_FOR, _COPIED = "gradwhy", "gradwhy.stands_for", "gradwhy.copied"
_numbers = itertools.count(1)
_CUSTOM = torch.autograd.function.BackwardCFunction
_view_versions: WeakIdMap[int] = WeakIdMap(of_contents=True)  # at which each was last seen to have its node
copies_met = False  # a model has run on copies of its weights


def next_number() -> int:
    """All the nodes that are met from now on get higher ones."""
    return next(_numbers)


def number(node: Node) -> int:
    return int(node.metadata[_TAG][0])


def node_of(tensor: Tensor) -> Node | None:
    """Its `grad_fn`."""
    root: Node = _node_of_view(tensor) if private.is_view(tensor) else tensor.grad_fn
    if root is not None and _TAG not in root.metadata:
        _tag(root)
    return root


def is_leaf(tensor: Tensor) -> bool:
    if private.is_view(tensor) and _node_of_view(tensor) is not None:
        return False
    try:
        return tensor.is_leaf
    except RuntimeError:  # as for `grad_fn`
        return False


def _node_of_view(view: Tensor) -> Node | None:
    """Once its base has been written, torch makes a new node when it is first asked.

    That must happen again at the op that needs it. An earlier node would run later in backward, and gradients would
    add up in another order. Making one also moves or drops the view's hooks, so there the base's node stands in.
    """
    if torch.is_inference_mode_enabled():  # some views would get no node at all, and lose their gradient
        with torch.inference_mode(False):
            return _node_of_view(view)
    version, base = private.version(view), private.base_of(view)
    if private.has_hooks(view) and _view_versions.get(view) not in (None, version) and base.requires_grad:
        return edge_of(base)[0]
    before = private.next_sequence_number()
    try:
        node = view.grad_fn
    except RuntimeError:  # it was taken under `no_grad`, or is one of several results
        return None
    if private.next_sequence_number() != before:
        private.outdate_node(view)
    elif node is not None:
        _view_versions[view] = version
    return node


def edge_of(tensor: Tensor) -> tuple[Node, int]:
    """Where its gradient goes, also if it is a leaf."""
    with torch.enable_grad():
        node, slot = torch.autograd.graph.get_gradient_edge(tensor)[:2]
    _tag(node)
    return node, slot


def _tag(root: Node | None) -> None:
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node is not None and _TAG not in (notes := node.metadata):
            edges = node.next_functions
            notes[_TAG] = next(_numbers), edges
            waiting += [child for child, _ in edges]


def is_custom(node: Node) -> bool:
    return isinstance(node, _CUSTOM)


def stand_in(node: Node, weight: Tensor) -> None:
    """The node made a view of a flat buffer, and the model uses that view as this weight."""
    node.metadata[_STANDS_FOR] = weight


def leaf_of(node: Node) -> Tensor | None:
    """The tensor whose gradient ends at this node."""
    return node.variable if hasattr(node, "variable") else node.metadata.get(_STANDS_FOR)  # type: ignore[no-any-return]


def copied_leaves(node: Node) -> Sequence[Node | None]:
    """For a node that hands out copies of many weights, as `nn.DataParallel`'s does: the weight behind each output."""
    global copies_met
    if not is_custom(node):
        return ()
    if _COPIED not in (notes := node.metadata):
        leaves = [child for child, _ in node.next_functions]
        shapes = [shape for shape, _ in private.input_layouts(node)]
        copies, rest = divmod(len(shapes), len(leaves) or 1)
        several = len(leaves) > 1 and not rest and (copies > 1 or node.name() == private.BROADCAST_NODE)
        alike = several and all(
            leaf is None or (hasattr(leaf, "variable") and leaf.variable.shape == shape)
            for leaf, shape in zip(leaves * copies, shapes, strict=True)
        )
        copies_met |= alike
        notes[_COPIED] = leaves * copies if alike else ()
    return notes[_COPIED]  # type: ignore[no-any-return]


def past_copies(node: Node | None, slot: int) -> Node | None:
    leaves = isinstance(node, _CUSTOM) and copied_leaves(node)
    return leaves[slot] if leaves else node


def children(node: Node) -> list[Node | None]:
    return [child for child, _ in node.metadata[_TAG][1]]


def model_children(node: Node) -> list[Node | None]:
    """As they would be if no wrapper had copied or flattened the weights."""
    notes = node.metadata
    edges = () if _STANDS_FOR in notes else notes[_TAG][1]
    return [past_copies(child, slot) if isinstance(child, _CUSTOM) else child for child, slot in edges]


def nodes_below(roots: Iterable[Node | None], stop: Container[Node] = ()) -> list[Node]:
    return reachable(roots, lambda node: () if node in stop else children(node))


def model_graph(roots: Iterable[Tensor]) -> list[Node]:
    return reachable(map(node_of, roots), model_children)


def leaves_below(root: Node) -> list[Tensor]:
    return [leaf for node in reachable([root], model_children) if (leaf := leaf_of(node)) is not None]


def numbers_since(tensor: Tensor, first: int) -> set[int]:
    """Of the nodes behind a tensor that nothing had met when `next_number` gave `first`."""
    found: set[int] = set()
    waiting = [node_of(tensor)]
    while waiting:
        if (node := waiting.pop()) is not None:
            own, edges = node.metadata[_TAG]
            if own > first and edges and own not in found:
                found.add(own)
                waiting += [child for child, _ in edges]
    return found
