"""Measure what arrives at each node of one backward, and what it sends on."""

from functools import partial
from typing import Any

from torch import Tensor

from gradwhy.observe.measure import SUM_BOUNDS
from gradwhy.observe.torch import measure, nodes, ops, private
from gradwhy.observe.torch.guard import Guard
from gradwhy.observe.torch.lineage import TorchLineage
from gradwhy.observe.trace.gradient_flow import ROUNDING, Edge, GradientFlow

MAX_NODES = 50_000


class BackwardTrace(GradientFlow):
    def __init__(self, roots: list[Tensor], lineage: TorchLineage, guard: Guard) -> None:
        graph = nodes.model_graph(roots)
        graph = graph if len(graph) <= MAX_NODES else []
        index = {node: number for number, node in enumerate(graph)}
        super().__init__(lineage, [lineage.op_of_node(node) for node in graph])
        self.names: list[str] = [node.name().rpartition("::")[2] for node in graph]
        self._cancelled: set[Edge] = set()
        self._reshapes: dict[Edge, int] = {}  # nodes that need no hook, by the only edge that leads to each
        self._handles = []
        for number, node in enumerate(graph):
            if (weight := lineage.weight_at(node)) is not None:
                self._leaves[number] = weight
                continue
            for slot, child in enumerate(nodes.model_children(node)):
                if child is not None:
                    self._incoming[index[child]].append((number, slot))
        hook, first = guard.hook(self._ran), {nodes.node_of(root) for root in roots}
        for number, node in enumerate(graph):
            if number in self._leaves:
                continue
            if self.names[number] in ops.RESHAPING_NODES and node not in first and len(self._incoming[number]) == 1:
                self._reshapes[self._incoming[number][0]] = number
            else:
                self._handles.append(node.register_hook(partial(hook, number)))

    def _ran(self, node: int, sent: tuple[Any, ...], arrived: tuple[Any, ...]) -> None:
        edges = self._incoming[node]
        size = self._arrives[node] = self._sends.get(edges[0], 0.0) if len(edges) == 1 else _largest(arrived)
        for slot, gradient in enumerate(sent):
            if gradient is not None:
                left = self._sends[node, slot] = _largest((gradient,))
                if left < SUM_BOUNDS[0] * size and _cancels(arrived[0], gradient, left + ROUNDING * size):
                    self._cancelled.add((node, slot))
            self._pass_through_reshapes((node, slot), gradient)

    def _pass_through_reshapes(self, edge: Edge, gradient: Tensor | None) -> None:
        size = self._sends.get(edge, 0.0)
        while (node := self._reshapes.get(edge)) is not None:
            self._arrives[node], edge = size, (node, 0)
            if gradient is not None:
                self._sends[edge] = size
                measure.work.add(measure.count(gradient))  # the first trace lasts by the size of the whole graph

    def remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _sums(self, edge: Edge) -> bool:
        return edge in self._cancelled or self.names[edge[0]].startswith(ops.SUMMING_NODES) or edge[1] < 0

    def _is_opaque(self, edge: Edge) -> bool:
        return self.names[edge[0]] == private.COMPILED_NODE

    def op_name(self, node: int) -> str:
        return super().op_name(node) or self.names[node].partition("Backward")[0]


def _cancels(arrived: Tensor | None, sent: Tensor, limit: float) -> bool:
    """Whether what arrives adds up to this little for a bias of this shape. A layer's node has many names."""
    values = None if arrived is None or arrived.is_sparse or sent.dim() != 1 else measure.plain(arrived)
    if values is None or values.dim() < 2:
        return False
    features = [dim for dim in {1, values.dim() - 1} if values.shape[dim] == len(sent)]  # channels first, or last
    sums = (values.sum([other for other in range(values.dim()) if other != dim]) for dim in features)
    return any(_largest((total,)) <= limit for total in sums)


def _largest(gradients: tuple[Any, ...]) -> float:
    """A gradient that cannot be measured counts as present."""
    sizes = [measure.largest(gradient) for gradient in gradients if gradient is not None]
    sizes = [1.0 if size is None else size for size in sizes]
    return next((size for size in sizes if size != size), max(sizes, default=0.0))  # type: ignore[return-value,type-var]
