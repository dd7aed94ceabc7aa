"""A glance takes the place of a routine sample while every weight is learning, at a fraction of the cost.

It follows the last round of the loop before the sample is due. Every gradient must be finite and not zero, before and
after each backward and at each step, and every step must leave new values. If anything else is seen, or could not be
seen, the sample is taken as planned.
"""

import math
from itertools import starmap

from gradwhy.evidence import Evidence
from gradwhy.observe.measure import Fingerprint, Tensor, largest_in
from gradwhy.observe.optimizers import Optimizers
from gradwhy.observe.readings import Readings
from gradwhy.observe.registry import Registry, Weight
from gradwhy.observe.schedule import GLANCE_GAP, Schedule
from gradwhy.observe.tracker import Pair, Tracker

LONGEST_ROUND = 16  # backward passes; a longer one costs little to sample, beside its own work


class Glances:
    def __init__(
        self,
        evidence: Evidence,
        registry: Registry,
        readings: Readings,
        tracker: Tracker,
        optimizers: Optimizers,
        schedule: Schedule,
    ) -> None:
        self._evidence, self._registry, self._readings = evidence, registry, readings
        self._tracker, self._optimizers, self._schedule = tracker, optimizers, schedule
        self._due = -1  # the sample that these are for
        self._sizes: dict[Weight, float] = {}  # of the gradients
        self._values: dict[Weight, Fingerprint | None] = {}  # before the step
        self._saw_symptom = False
        self._since = 0
        self.round = 1  # backward passes in which each optimizer has a step
        self._is_promising = False  # nothing stood in the way when the last sample was due
        self.sufficed = False  # the last time

    @property
    def begin(self) -> float:
        """The time of the first backward that the next one follows."""
        return self._schedule.next_sample - self.round + 1 if self._is_promising else math.inf

    def look_at_gradients(self, pairs: list[Pair]) -> None:
        """Those that a backward is about to add to, that it has reached, or that a step is about to use."""
        if self._due != self._schedule.next_sample:
            self._forget(self._schedule.next_sample)
        for tensor, weight in pairs:
            if weight.held and self._is_at_hand(tensor, weight) and (gradient := tensor.grad) is not None:
                size = self._registry.measure.largest(gradient) or 0.0
                self._saw_symptom |= not 0 < size < math.inf
                self._sizes[weight] = max(size, self._sizes.get(weight, 0.0))

    def before_step(self, pairs: list[Pair]) -> None:
        self.look_at_gradients(pairs)
        fingerprint = self._registry.measure.fingerprint
        self._values.update((weight, fingerprint(tensor)) for tensor, weight in pairs if weight in self._sizes)

    def spare_sample(self, may_suffice: bool) -> None:
        """Put off the routine sample that is due now, if it would show nothing."""
        since, time = self._since, self._evidence.time
        if since == time:  # the fast path has tried already
            return
        reached = [pair for pair in self._registry.weights.items() if pair[1].reached_time > since]
        others = (pair for pair in self._registry.taking_part() if pair[1].reached_time <= since)
        optimizers = self._optimizers.stepped_since(since)
        self.round = max([1, *(state.pause for state in optimizers)])
        self._is_promising = may_suffice and self.round <= LONGEST_ROUND and all(starmap(self._is_well, reached))
        self._is_promising = self._is_promising and all(starmap(self._stands_still, others))
        is_steady = self._is_promising and self._tracker.is_steady({weight for _, weight in reached})
        # A step that has just been sampled needs no glance.
        glanced = [(t, w) for t, w in reached if not (self._tracker.sampling and w.settled_time >= w.reached_time)]
        self.sufficed = is_steady and bool(reached) and all(starmap(self._has_learned, glanced))
        if self.sufficed:
            self._tracker.note_learning({weight: self._sizes[weight] for _, weight in glanced})
            for state in optimizers:
                state.sampled_at = state.record.steps
            self._schedule.put_off_sample(time, GLANCE_GAP)
        self._since = time
        self._forget(-1)

    def _forget(self, due: int) -> None:
        self._due, self._sizes, self._values, self._saw_symptom = due, {}, {}, False

    def _is_at_hand(self, tensor: Tensor, weight: Weight) -> bool:
        return weight.home is None and tensor.is_leaf and not self._readings.on_device(tensor)

    def _is_well(self, tensor: Tensor, weight: Weight) -> bool:
        return self._is_at_hand(tensor, weight) and self._tracker.is_well(weight)

    def _stands_still(self, tensor: Tensor, weight: Weight) -> bool:
        """A frozen one, or a target network's. What other code does to it is for a sample to record."""
        now = self._registry.measure.fingerprint(tensor) if self._is_at_hand(tensor, weight) else None
        return now is not None and weight.mark is not None and now.same(weight.mark)

    def _has_learned(self, tensor: Tensor, weight: Weight) -> bool:
        if self._saw_symptom or self._due != self._schedule.next_sample or (old := self._values.get(weight)) is None:
            return False
        now = self._registry.measure.fingerprint(tensor)
        return now is not None and not now.same(old) and math.isfinite(largest_in(now.values))
