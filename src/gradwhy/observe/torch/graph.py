"""Measure what arrives at each node of one backward, and what it sends on."""

from functools import partial
from typing import Any

from torch import Tensor

from gradwhy.observe.common.gradient_flow import Edge, GradientFlow
from gradwhy.observe.common.registry import Registry
from gradwhy.observe.torch import ops, private, probes
from gradwhy.observe.torch.guard import Guard
from gradwhy.observe.torch.lineage import TorchLineage, nodes_below

MAX_NODES = 50_000
_BIAS_INPUTS = {
    "AddmmBackward0": 0,
    "ConvolutionBackward0": 2,
    "NativeLayerNormBackward0": 2,
    "NativeBatchNormBackward0": 2,
    "NativeGroupNormBackward0": 2,
}


class BackwardTrace(GradientFlow):
    def __init__(self, roots: list[Tensor], lineage: TorchLineage, registry: Registry, guard: Guard) -> None:
        nodes = nodes_below([root.grad_fn for root in roots])
        nodes = nodes if len(nodes) <= MAX_NODES else []
        index = {node: number for number, node in enumerate(nodes)}
        super().__init__(lineage, [lineage.op_of_node(node) for node in nodes])
        self.names: list[str] = [node.name().rpartition("::")[2] for node in nodes]
        self._handles = []
        for number, node in enumerate(nodes):
            if hasattr(node, "variable"):
                self._leaves[number] = registry.weight_for(node.variable) or lineage.new_leaf(node.variable)
                continue
            for slot, (child, _) in enumerate(node.next_functions):
                if child is not None:
                    self._incoming[index[child]].append((number, slot))
            self._handles.append(node.register_hook(guard.hook(partial(self._ran, number))))

    def _ran(self, node: int, sent: tuple[Any, ...], arrived: tuple[Any, ...]) -> None:
        edges = self._incoming[node]
        self._arrives[node] = self._sends.get(edges[0], 0.0) if len(edges) == 1 else _largest(arrived)
        for slot, gradient in enumerate(sent):
            if gradient is not None:
                self._sends[node, slot] = _largest((gradient,))

    def remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _sums(self, edge: Edge) -> bool:
        name = self.names[edge[0]]
        return name.startswith(ops.SUMMING_NODES) or _BIAS_INPUTS.get(name) == edge[1] or edge[1] < 0

    def _is_opaque(self, edge: Edge) -> bool:
        return self.names[edge[0]] == private.COMPILED_NODE

    def op_name(self, node: int) -> str:
        op = self.ops[node]
        return op.name if op else self.names[node].partition("Backward")[0]


def _largest(gradients: tuple[Any, ...]) -> float:
    """A gradient that cannot be measured counts as present."""
    sizes = [probes.largest(gradient) for gradient in gradients if gradient is not None]
    sizes = [1.0 if size is None else size for size in sizes]
    return next((size for size in sizes if size != size), max(sizes, default=0.0))  # type: ignore[return-value,type-var]
