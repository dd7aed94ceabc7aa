"""Whether each line that clips gradients finds any."""

from gradwhy.evidence import Clipping, Evidence
from gradwhy.observe import sites
from gradwhy.observe.common.probes import Tensor
from gradwhy.observe.common.registry import Registry


class Clippings:
    def __init__(self, evidence: Evidence, registry: Registry) -> None:
        self._evidence = evidence
        self._registry = registry
        self._clippings: dict[tuple[int, int], Clipping] = {}

    def note(self, tensors: list[Tensor]) -> None:
        where, evidence = sites.here(), self._evidence
        clipping = self._clippings.get(where.key)
        if clipping is None:
            clipping = self._clippings[where.key] = Clipping(where.site())
            evidence.clippings.append(clipping)
        idle, reason = True, "no-gradient" if tensors else "empty"
        for tensor in tensors:
            weight = self._registry.weights.get(tensor)
            if weight is None:
                idle = False
            elif tensor.grad is not None or weight.replaces:
                idle = weight.reached_time <= weight.stepped_time and not weight.external
                reason = "after-step" if weight.stepped_time == evidence.time else reason
            if not idle:
                break
        clipping.idle.note(idle, evidence.time, evidence.steps)
        if idle:
            clipping.reason = reason  # type: ignore[assignment]
