"""A glance takes the place of a routine sample while every weight is learning, at a fraction of the cost.

It checks that each gradient is finite and not zero at a step, and that each value is another at the next backward.
If anything else is seen, or could not be seen, that backward is sampled as it would have been. So no symptom waits.
"""

import math

from gradwhy.evidence import Evidence, Optimizer
from gradwhy.observe.measure import Fingerprint, Tensor
from gradwhy.observe.readings import Readings
from gradwhy.observe.registry import Registry, Weight
from gradwhy.observe.schedule import Schedule
from gradwhy.observe.tracker import Pair, Tracker

LONGEST_PAUSE = 16  # backward passes before a sample, within which an optimizer's last step is expected


class Glances:
    def __init__(
        self, evidence: Evidence, registry: Registry, readings: Readings, tracker: Tracker, schedule: Schedule
    ) -> None:
        self._evidence = evidence
        self._registry = registry
        self._readings = readings
        self._tracker = tracker
        self._schedule = schedule
        self._seen: dict[Weight, tuple[float | None, Fingerprint | None]] = {}  # at its last step
        self._since = 0
        self._is_promising = False  # all was well when the last sample was due

    def begin_at(self, optimizer: Optimizer) -> float:
        """The time from which a step of it may be its last before the next routine sample."""
        pause = min(max(optimizer.longest_pause, 1), LONGEST_PAUSE)
        return self._schedule.next_sample - pause + 1 if self._is_promising else math.inf

    def before_step(self, pairs: list[Pair]) -> None:
        measure = self._registry.measure
        for tensor, weight in pairs:
            if weight.reached_time and self._is_at_hand(tensor, weight) and (gradient := tensor.grad) is not None:
                self._seen[weight] = measure.largest(gradient), measure.fingerprint(tensor)

    def _is_at_hand(self, tensor: Tensor, weight: Weight) -> bool:
        return weight.home is None and tensor.is_leaf and not self._readings.on_device(tensor)

    def find_all_well(self, may_suffice: bool) -> bool:
        """When a routine sample is due. A step that has just been sampled needs no glance."""
        tracker, seen, since = self._tracker, self._seen, self._since
        if since == self._evidence.time:
            return False  # the fast path has asked already
        self._seen, self._since = {}, self._evidence.time
        pairs = [pair for pair in self._registry.weights.items() if pair[1].reached_time > since]
        self._is_promising = may_suffice and all(self._is_at_hand(*pair) and tracker.is_well(pair[1]) for pair in pairs)
        if not (self._is_promising and pairs and tracker.is_steady({weight for _, weight in pairs})):
            return False
        sizes = {}
        for tensor, weight in pairs:
            if not (tracker.sampling and weight.settled_time >= weight.reached_time):
                size, old = seen.get(weight, (None, None))
                now = self._registry.measure.fingerprint(tensor) if old is not None else None
                if not (size and math.isfinite(size)) or old is None or now is None or now.same(old):
                    return False
                sizes[weight] = size
        tracker.note_learning(sizes)
        return True
