"""The loss: how large it is, and what it was made of if backward raised because it has no graph."""

from collections.abc import Callable

from gradwhy.evidence import GraphlessLoss, Site
from gradwhy.observe.collector import Backward, Collector
from gradwhy.observe.loop import Loop


class LossCollector(Collector):
    def __init__(self, loop: Loop, no_graph: tuple[str, ...], disabled_at: Callable[[], Site | None]) -> None:
        self._loop = loop
        self._no_graph = no_graph  # the framework's words for that error
        self._disabled_at = disabled_at

    def before_backward(self, backward: Backward) -> None:
        loop = self._loop
        loop.evidence.graphless = None
        if loop.tracker.sampling and backward.roots and (loss := loop.readings.largest(backward.roots[0])) is not None:
            loop.evidence.first_loss, loop.evidence.last_loss = loop.evidence.first_loss or loss, loss

    def backward_failed(self, backward: Backward, error: BaseException) -> None:
        loop = self._loop
        if any(words in str(error) for words in self._no_graph):
            reads = list(loop.lineage.weights_in(backward.loss.reads if backward.loss else 0))
            loop.model_scan.refresh()
            for weight in reads:
                weight.recall_freeze()
            numbers = [weight.record.id for weight in reads]
            site, step = backward.where.site(), loop.evidence.steps
            loop.evidence.graphless = GraphlessLoss(site, step, backward.traced, numbers, self._disabled_at())
