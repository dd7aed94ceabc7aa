"""Whether each line that clips gradients finds any."""

from gradwhy.evidence import Clipping
from gradwhy.observe.collector import Collector
from gradwhy.observe.loop import Loop
from gradwhy.observe.measure import Tensor
from gradwhy.observe.source import sites


class ClippingCollector(Collector):
    """A framework's subclass hooks its clipping functions, and calls `note`."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._clippings: list[Clipping] = []
        self._by_line: dict[tuple[int, int], Clipping] = {}
        loop.evidence.clippings = self._clippings

    def is_steady(self) -> bool:
        return not any(clipping.idle.count for clipping in self._clippings)

    def note(self, tensors: list[Tensor]) -> None:
        where, evidence = sites.here(), self._loop.evidence
        clipping = self._by_line.get(where.key)
        if clipping is None:
            clipping = self._by_line[where.key] = Clipping(where.site())
            self._clippings.append(clipping)
        idle, reason = True, "no-gradient" if tensors else "empty"
        for tensor in tensors:
            weight = self._loop.registry.weights.get(tensor)
            if weight is None or weight.stands_for:
                idle = False
            elif tensor.grad is not None or weight.replaces:
                idle = weight.reached_time <= weight.stepped_time and not weight.external
                reason = "after-step" if weight.stepped_time == evidence.time else reason
            if not idle:
                break
        clipping.idle.note(idle, evidence.time, evidence.steps)
        if idle:
            clipping.reason = reason  # type: ignore[assignment]
