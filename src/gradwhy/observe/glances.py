"""A glance takes the place of a routine sample while every weight is learning, at a fraction of the cost.

It checks that each gradient is finite and not zero at a step, and that each value is another at the next backward.
If anything else is seen, or could not be seen, that backward is sampled as it would have been. So no symptom waits.
"""

import math
from itertools import starmap

from gradwhy.evidence import Evidence, Optimizer
from gradwhy.observe.measure import Fingerprint, Tensor
from gradwhy.observe.readings import Readings
from gradwhy.observe.registry import Registry, Weight
from gradwhy.observe.schedule import Schedule
from gradwhy.observe.tracker import Pair, Tracker

LONGEST_PAUSE = 16  # backward passes before a sample, within which an optimizer's last step is expected

Seen = dict[Weight, tuple[float | None, Fingerprint | None]]  # its largest gradient and its value, at its last step


class Glances:
    def __init__(
        self, evidence: Evidence, registry: Registry, readings: Readings, tracker: Tracker, schedule: Schedule
    ) -> None:
        self._evidence = evidence
        self._registry = registry
        self._readings = readings
        self._tracker = tracker
        self._schedule = schedule
        self._seen: Seen = {}
        self._since = 0
        self._is_promising = False  # nothing stood in the way when the last sample was due
        self.sufficed = False  # the last time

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

    def suffice(self, may_suffice: bool) -> bool:
        """When a routine sample is due."""
        seen, since, time = self._seen, self._since, self._evidence.time
        if since < time:  # or the fast path has asked already
            self._seen, self._since = {}, time
            reached = [pair for pair in self._registry.weights.items() if pair[1].reached_time > since]
            others = (pair for pair in self._registry.taking_part() if pair[1].reached_time <= since)
            self._is_promising = may_suffice and all(starmap(self._is_well, reached))
            self._is_promising = self._is_promising and all(starmap(self._stands_still, others))
            is_steady = self._is_promising and self._tracker.is_steady({weight for _, weight in reached})
            self.sufficed = is_steady and bool(reached) and self._all_learn(reached, seen)
        return self.sufficed

    def _is_well(self, tensor: Tensor, weight: Weight) -> bool:
        return self._is_at_hand(tensor, weight) and self._tracker.is_well(weight)

    def _stands_still(self, tensor: Tensor, weight: Weight) -> bool:
        """A frozen one, or a target network's. What other code does to it is for a sample to record."""
        now = self._registry.measure.fingerprint(tensor) if self._is_at_hand(tensor, weight) else None
        return now is not None and weight.mark is not None and now.same(weight.mark)

    def _all_learn(self, reached: list[Pair], seen: Seen) -> bool:
        sizes = {}
        for tensor, weight in reached:
            if self._tracker.sampling and weight.settled_time >= weight.reached_time:
                continue  # its last step was sampled
            size, old = seen.get(weight, (None, None))
            now = self._registry.measure.fingerprint(tensor) if size and math.isfinite(size) else None
            if size is None or old is None or now is None or now.same(old):
                return False
            sizes[weight] = size
        self._tracker.note_learning(sizes)
        return True
