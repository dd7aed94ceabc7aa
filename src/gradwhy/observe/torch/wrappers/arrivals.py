"""Which weights a backward reaches, where `.grad` does not tell: it is taken away at once, or filled in with zeros."""

from functools import partial
from typing import Any

from torch import Tensor

from gradwhy.observe.loop import Loop, LoopPart
from gradwhy.observe.readings import Reading
from gradwhy.observe.registry import Weight
from gradwhy.observe.torch import nodes
from gradwhy.observe.tracker import Pair


class Arrivals(LoopPart):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._guard = loop.guard
        self._history = loop.recorder.options.history
        self._handles: list[Any] = []
        self._sizes: dict[Weight, Reading] = {}

    def before_backward(self, roots: list[Tensor], doubtful: list[Pair]) -> None:
        self._sizes = {}
        hooked = {weight: tensor for tensor, weight in (*self._tracker.taken, *doubtful)}
        self._handles = [t.register_hook(self._guard.hook(partial(self._arrived, w))) for w, t in hooked.items()]
        if nodes.copies_met:
            self._pass_over_unused_copies(roots)

    def _pass_over_unused_copies(self, roots: list[Tensor]) -> None:
        """Autograd fills in zeros for the outputs of a node that nothing used."""
        graph = nodes.model_graph(roots)
        copying = {child for node in graph for child in nodes.children(node) if nodes.copied_leaves(child)}
        for leaf in {leaf for node in copying for leaf in nodes.copied_leaves(node) if leaf is not None} - {*graph}:
            if (weight := self._registry.weights.get(leaf.variable)) is not None:
                self._tracker.pass_over(weight)

    def expect_at(self, node: nodes.Node, weight: Weight) -> None:
        """For a weight that the model reads as a view. The hook goes with the graph."""
        node.register_prehook(self._guard.hook(lambda gradients: self._arrived(weight, gradients[0])))

    def _arrived(self, weight: Weight, gradient: Tensor | None) -> None:
        """It is measured now, because to keep it would undo the saving that the library is there for."""
        if gradient is not None:
            wanted = [gradient if self._tracker.sampling else None]
            (self._sizes[weight],) = self._readings.ask("largest", wanted)
            if self._history and self._tracker.sampling:
                (weight.gradient_norm,) = self._readings.ask("norm", wanted)

    def remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def collect(self) -> list[Pair]:
        """Those that only a hook saw. The tracker must have collected the others."""
        found, self._sizes = self._sizes, {}
        return self._tracker.deliver_taken(found)
