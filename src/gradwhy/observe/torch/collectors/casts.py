"""Casts of the weights that `autocast` keeps past a step, because its block has not ended."""

import torch

from gradwhy.evidence.gradients import StaleCast
from gradwhy.observe.collector import Backward, Collector, Step
from gradwhy.observe.loop import Loop, LoopPart
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack
from gradwhy.observe.torch import nodes, private


class CastsCollector(LoopPart, Collector):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._casts: list[StaleCast] = []
        self._evidence.stale_casts = self._casts
        self._entered = CallStack([])
        self._first_node = 0  # after the last step that was taken inside a block

    def install(self) -> None:
        guard = self._loop.guard
        guard.passing.add(self._entering)
        guard.wrap(torch.autocast, "__enter__", self._entering, unless=lambda: not self._loop.tracing)

    def _entering(self, *_: object) -> None:
        if not private.in_autocast():
            self._entered = sites.here()

    def after_step(self, step: Step) -> None:
        self._first_node = private.next_sequence_number() if private.in_autocast() else 0

    def before_backward(self, backward: Backward) -> None:
        if not (self._first_node and backward.traced):
            return
        fresh = (
            node for node in nodes.model_graph(backward.roots) if private.sequence_number(node) >= self._first_node
        )
        kept = {cast for node in fresh for cast in nodes.children(node) if cast and private.is_cast(cast)}
        old = (nodes.children(cast)[0] for cast in kept if private.sequence_number(cast) < self._first_node)
        weights = (self._registry.weights.get(leaf) for node in old if (leaf := nodes.leaf_of(node)) is not None)
        if numbers := sorted(weight.record.id for weight in weights if weight and weight.stepped_time):
            site = self._entered.site()
            if (cast := next((cast for cast in self._casts if cast.site == site), None)) is None:
                self._casts.append(cast := StaleCast(site))
            cast.parameters, cast.seen = numbers, cast.seen + 1
