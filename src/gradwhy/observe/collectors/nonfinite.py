"""Where a NaN or an infinity was born. That must be found at once: one step later, everything is NaN."""

import math

from gradwhy.evidence import Mark, Origin
from gradwhy.observe.collector import Collector, Step
from gradwhy.observe.loop import LoopPart
from gradwhy.observe.trace import vocabulary
from gradwhy.observe.trace.dataflow import Op


def is_bad(value: float | None) -> bool:
    return value is not None and not math.isfinite(value)


class NonFinite(LoopPart, Collector):
    """A framework's subclass finds the op. The tracker's `spoilt` says that a row of bad gradients has begun."""

    def is_steady(self) -> bool:
        return not self._tracker.spoilt

    def after_step(self, step: Step) -> None:
        """A NaN may lie in a weight for good, as in an embedding's unused row. No later step is to blame for it."""
        pairs, site = step.pairs, step.state.record.step_site

        def check() -> None:
            bad = [weight for _, weight in pairs if weight.record.non_finite and weight.step_moved]
            if bad and not self._tracker.spoilt:
                is_new = any(weight.finite_before_step for weight in bad)
                self._set(Origin("step" if is_new else "unknown", "", site, 0, exact=is_new))
                self._tracker.spoilt = True

        if self._tracker.sampling:
            self._loop.readings.then(check)

    def _note_gradients(self, bad: bool) -> None:
        self._tracker.wants_trace |= bad and not self._tracker.spoilt
        self._tracker.spoilt = bad

    def _set(self, origin: Origin, step: int | None = None) -> None:
        """`step` is given for what is only found out later."""
        spread = any(record.non_finite for record in self._evidence.parameters.values())
        if step is not None or not (origin.phase == "unknown" and spread and self._evidence.origin is not None):
            origin.step = self._evidence.steps if step is None else step
            self._evidence.origin = origin


def traced_origin(loss: Op) -> Origin | None:
    """Follow the values that are not finite back to the first op that made one."""
    chain = [loss]
    while bad := [parent for parent in chain[-1].parents if is_bad(parent.total)]:
        chain.append(min(bad, key=lambda parent: (not math.isnan(parent.total or 0.0), parent.serial)))
    first = chain[-1]
    if first.where is None or (first.blind and not first.parents):
        return None
    weights = [parent.weight for parent in first.parents if parent.weight is not None]
    misjudged = [weight for weight in weights if weight.holds_codes and not weight.born_non_finite]
    for weight in misjudged:
        weight.holds_codes = False  # it was read as numbers after all
    if misjudged or any(weight.record.non_finite for weight in weights):
        return Origin("unknown", first.name, first.site(), 0, exact=False)
    turned = next((op for op in reversed(chain) if math.isnan(op.total or 0.0)), None)
    if first.name in vocabulary.MASKS and turned is not None and turned is not first and (mask := first.site()):
        # An infinite mask is meant; the fault is the op that could not take it.
        return Origin("forward", turned.name, turned.site(), 0, related=[Mark(mask, "the infinity comes from here")])
    return Origin("input" if first.bad_input else "forward", first.name, first.site(), 0)
