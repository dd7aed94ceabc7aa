"""Where a NaN or an infinity was born. That must be found at once: one step later, everything is NaN."""

import math

from gradwhy.evidence import Evidence, Mark, Origin, Site
from gradwhy.observe.common import vocabulary
from gradwhy.observe.common.dataflow import Op
from gradwhy.observe.common.pulse import Pair


def is_bad(value: float | None) -> bool:
    return value is not None and not math.isfinite(value)


class NonFinite:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self.ongoing = False

    def after_step(self, pairs: list[Pair], site: Site | None) -> None:
        if not self.ongoing and any(weight.record.non_finite and weight.step_moved for _, weight in pairs):
            self._set(Origin("step", "", site, 0))
            self.ongoing = True

    def _set(self, origin: Origin) -> None:
        if origin.phase == "unknown" and any(record.non_finite for record in self._evidence.parameters.values()):
            if self._evidence.origin is not None:
                return
        origin.step = self._evidence.steps
        self._evidence.origin = origin


def traced_origin(loss: Op) -> Origin | None:
    """Follow the values that are not finite back to the first op that made one."""
    chain = [loss]
    while bad := [parent for parent in chain[-1].parents if is_bad(parent.total)]:
        chain.append(min(bad, key=lambda parent: (not math.isnan(parent.total or 0.0), parent.serial)))
    first = chain[-1]
    if first.where is None or (first.blind and not first.parents):
        return None
    if any(parent.weight is not None and parent.weight.record.non_finite for parent in first.parents):
        return Origin("unknown", first.name, first.site(), 0, exact=False)
    turned = next((op for op in reversed(chain) if math.isnan(op.total or 0.0)), None)
    if first.name in vocabulary.MASKS and turned is not None and turned is not first and (mask := first.site()):
        # An infinite mask is meant; the fault is the op that could not take it.
        return Origin("forward", turned.name, turned.site(), 0, related=[Mark(mask, "the infinity comes from here")])
    return Origin("input" if first.bad_input else "forward", first.name, first.site(), 0)
