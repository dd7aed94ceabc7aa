"""Which lines held the memory, when a traced step ran out of it."""

import torch

from gradwhy.observe.collector import Backward, Collector
from gradwhy.observe.loop import Loop
from gradwhy.observe.torch import memory, nodes
from gradwhy.observe.torch.lineage import TorchLineage


class OutOfMemory(Collector):
    def __init__(self, loop: Loop, lineage: TorchLineage) -> None:
        self._loop = loop
        self._lineage = lineage

    def after_backward(self, backward: Backward) -> None:
        self._loop.evidence.out_of_memory = []  # as after a search for the largest batch

    def backward_failed(self, backward: Backward, error: BaseException) -> None:
        self.note(error)

    def note(self, error: BaseException) -> None:
        exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
        if self._loop.tracing and exhausted:
            graph = nodes.nodes_below(nodes.node_of(tensor) for tensor, _ in self._lineage.values.items())
            self._loop.evidence.out_of_memory = memory.holders(graph, self._lineage.site_of_node)
            self._loop.recorder.write()
