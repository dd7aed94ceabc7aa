"""The pulse: which weights each backward reaches, always, and their gradients and movement whenever it looks."""

import math
from collections.abc import Hashable
from functools import partial

import numpy as np

from gradwhy.evidence import Evidence, Streak
from gradwhy.observe import sites
from gradwhy.observe.common.probes import Fingerprint, Tensor
from gradwhy.observe.common.readings import Reading, Readings
from gradwhy.observe.common.registry import Registry, Weight
from gradwhy.observe.sites import Where

Pair = tuple[Tensor, Weight]


class Pulse:
    def __init__(self, evidence: Evidence, registry: Registry, readings: Readings) -> None:
        self._readings = readings
        self._evidence = evidence
        self._registry = registry
        self._probes = registry.probes
        self.looking = False
        self.surprised = False  # a symptom has begun that a trace should explain
        self.doubtful = False  # another look is needed, as at a weight that was never measured
        self.step_time = 0  # of any optimizer's last step
        self.read_time = 0  # of the last backward whose gradients the user's code read
        self.clearing_all = False
        self.ending = False  # no forward pass follows the last step, so nothing has had the chance to undo it
        self.gradients: dict[Weight, Tensor] = {}  # of the backward in progress
        # Gradients and their versions when it began, if a backward is only reported once it is under way.
        self.known_before: dict[Weight, tuple[Tensor | None, int]] = {}
        self.look_since = 0
        self._cleared_by: Where | None = None
        self._cleared_time = 0
        self._before: dict[Weight, tuple[Tensor, Tensor | None, int]] = {}
        self._path: Hashable = None
        self._canary: Weight | None = None
        self._canary_value: Fingerprint | None = None
        self._canary_version = 0
        self._canary_hides = False  # it is updated through `.data`, which leaves its version alone

    def note(self, streak: Streak, seen: bool) -> None:
        streak.note(seen, self._evidence.time, self._evidence.steps)

    def watch(self, streak: Streak, seen: bool) -> None:
        """Note a symptom whose cause only a trace can show."""
        was_unusual = streak.count >= 2 and streak.unusual
        self.note(streak, seen)
        self.surprised |= streak.count == 1 and not streak.longest and seen
        self.surprised |= streak.count >= 2 and streak.unusual and not was_unusual

    def newly_zero(self) -> bool:
        streaks = (weight.record.zero for _, weight in self._registry.weights.items())
        return any(streak.count and not streak.always for streak in streaks)

    def clearing(self, where: Where | None = None) -> None:
        self._cleared_by, self._cleared_time = where or sites.here(), self._evidence.time

    def cleared_since_backward(self) -> Where | None:
        return self._cleared_by if self._cleared_time == self._evidence.time else None

    def gradient_assigned(self, weight: Weight, value: Tensor | None) -> None:
        if value is None:
            self.clearing()
        else:
            weight.external = bool(self._probes.largest(value)) if self.looking else weight.external
            if not weight.external:
                self.clearing()

    def close(self, traced: bool) -> bool:
        """End the stretch since the last backward. Returns whether code other than an optimizer updated a weight."""
        if not self.looking:
            return self._canary_moved()
        self._readings.fetch()
        pairs = self._registry.taking_part()
        by_hand = [weight for tensor, weight in pairs if self._compare(tensor, weight, traced)]
        if by_hand:
            self._canary = min(by_hand, key=lambda weight: math.prod(weight.record.shape))
        self._canary_value = self._canary.mark if self._canary else None
        if self._canary and (tensor := self._registry.weights.at(self._canary.key)) is not None:
            self._canary_hides = (self._canary_hides or bool(by_hand)) & (not self._canary_written(tensor))
        return bool(by_hand)

    def moved_by_hand(self) -> bool:
        """Whether `close` would find an update, asked without ending the stretch."""
        known = [(self._canary, self._canary_value)] if self._canary else []
        if self.looking:
            known = [(weight, weight.mark) for _, weight in self._registry.taking_part() if weight.fed_since_mark]
        for weight, old in known if self.step_time < self._evidence.time else ():
            tensor = self._registry.weights.at(weight.key)
            if (
                old is not None
                and tensor is not None
                and (now := self._probes.fingerprint(tensor))
                and not now.same(old)
            ):
                return True
        return False

    def _canary_moved(self) -> bool:
        """With no optimizer to count steps, one small weight is read at every backward."""
        if self._canary is None or self.step_time == self._evidence.time:
            return False
        tensor = self._registry.weights.at(self._canary.key)
        if tensor is not None and self._readings.is_remote(tensor):  # reading it would wait for the device
            return self._canary_written(tensor) or self._canary_hides
        old, self._canary_value = self._canary_value, None if tensor is None else self._probes.fingerprint(tensor)
        return old is not None and self._canary_value is not None and not self._canary_value.same(old)

    def _canary_written(self, tensor: Tensor) -> bool:
        old, self._canary_version = self._canary_version, self._probes.version(tensor)
        return old != self._canary_version

    def read_ahead(self, roots: list[Tensor]) -> None:
        """All that a backward that is looked at reads before it begins."""
        pairs = [pair for pair in self._registry.weights.items() if self._readings.is_remote(pair[0])]
        if pairs:
            self._readings.read_ahead("fingerprint", [tensor for tensor, _ in self._registry.taking_part()])
            gradients = (tensor.grad for tensor, _ in pairs if tensor.is_leaf)
            self._readings.read_ahead(
                "largest", [*roots, *(gradient for gradient in gradients if gradient is not None)]
            )
        self._readings.fetch()

    def _compare(self, tensor: Tensor, weight: Weight, traced: bool) -> bool:
        record, old, stepped = weight.record, weight.mark, weight.after_step
        now = weight.mark = self._readings.fingerprint(tensor)
        adjacent, fed = weight.mark_time == self._evidence.time - 1, weight.fed_since_mark
        weight.mark_time, weight.after_step, weight.fed_since_mark = self._evidence.time, None, False
        redrawn, weight.redrawn = weight.redrawn, False
        if now is None:
            return False
        self.check_finite(tensor, weight, now, first=old is None)
        if old is None:
            return False
        record.changed |= not now.same(old)
        if stepped is not None:
            record.adjusted += not now.same(stepped)
            # L-BFGS has done its moving before its last backward.
            if weight.step_moved and adjacent and not stepped.same(old) and not self.ending:
                self.watch(record.undone, now.same(old))
                if traced:
                    self.note(record.redrawn, redrawn)
            elif not now.same(stepped) and not fed:
                record.written += 1
            elif fed and not (weight.step_moved or now.same(old) or now.same(stepped)):
                self.note_fed(weight, now.move_from(old) or 1.0, changed=True)  # the step's result is written later
            return False
        if now.same(old):
            if fed and not (weight.held and weight.stepped_time > weight.reached_time - 1):
                self.note(record.still, True)
            return False
        weight.lost = 0
        if not fed:
            record.written += not record.reached or (adjacent and weight.stepped_time < self._evidence.time)
            return False
        if weight.held and not adjacent and weight.stepped_time:
            return False  # steps that we did not look at
        self.note_fed(weight, now.move_from(old) or 1.0, changed=True)
        weight.pending = 0
        if not weight.held and adjacent:
            self.consume(weight, weight.gradient or 0.0)
        return adjacent

    def check_finite(self, tensor: Tensor, weight: Weight, now: Fingerprint, first: bool) -> None:
        record = weight.record
        if first:
            weight.born_non_finite = bool(np.isinf(now.values).any())  # such as a CRF's forbidden transitions
        if weight.born_non_finite:
            record.non_finite = bool(np.isnan(now.values).any())
        elif record.overflow.count or record.non_finite:
            record.non_finite = not math.isfinite(self._probes.largest(tensor) or 0.0)
        else:
            record.non_finite = not np.isfinite(now.values).all()

    def start_looking(self) -> None:
        if not self.looking:
            for _, weight in self._registry.weights.items():
                weight.consumed, weight.carry, weight.gradient = 0.0, None, None
            self.looking, self.look_since = True, self._evidence.time
            self.close(traced=False)

    def before_backward(self, where: Where, spoilt: bool) -> None:
        """`spoilt` says that the last gradients were not finite, so that it was right to throw them away."""
        self._path = path = where.path
        other_step = self.step_time == self._evidence.time - 1
        self._before = before = {}
        for tensor, weight in self._registry.weights.items():
            if not (tensor.requires_grad and tensor.is_leaf):
                continue
            gradient = tensor.grad
            now = gradient, 0 if gradient is None else self._probes.version(gradient)
            gradient, version = self.known_before.get(weight, now)
            before[weight] = tensor, gradient, version
            empty = gradient is None
            if weight.replaces:
                continue
            if not weight.pending:  # the first backward for a step
                if weight.began_empty and not empty and weight.held:
                    weight.left_over += 1
                    self.surprised |= weight.left_over <= 3  # a GAN's critic has one at every other backward
                weight.began_empty = empty and weight.reached_time > 0
            if self.looking and (weight.consumed or (weight.pending and weight.gradient)):
                size = 0.0 if gradient is None else self._readings.largest(gradient)
                empty = size == 0
                if weight.consumed and weight.carry is not False and size is not None:
                    weight.carry = not empty and (weight.carry or not weight.held or size >= 0.999 * weight.consumed)
            if empty and weight.pending:
                same_loop = weight.backward_path == path and not (other_step or spoilt)
                weight.lost = weight.lost + weight.pending if same_loop else 0
                weight.pending = 0
                weight.record.discarded += 1
                if same_loop and self.looking and self._cleared_by:
                    weight.record.cleared_at = self._cleared_by.site()

    def collect(self, weights: list[Weight] | None = None) -> list[Pair]:
        """Those that the backward in progress has reached so far. Accumulating in place raises a gradient's version."""
        reached = []
        for weight in list(self._before) if weights is None else weights:
            if (before := self._before.pop(weight, None)) is not None:
                tensor, old, version = before
                gradient = tensor.grad
                if gradient is not None and (gradient is not old or self._probes.version(gradient) != version):
                    reached.append((tensor, weight, gradient))
        return self.deliver(reached, direct=False)

    def pass_over(self, weight: Weight) -> None:
        """The backward in progress wrote to its gradient, and still did not reach it."""
        self._before.pop(weight, None)
        weight.passed_over = True

    def deliver(self, reached: list[tuple[Tensor, Weight, Tensor]], direct: bool) -> list[Pair]:
        time, path, site = self._evidence.time, self._path, self._evidence.last_backward
        for tensor, weight, _ in reached:
            record = weight.record
            if not weight.listed:
                self._registry.publish(tensor, weight)
                self._registry.changed |= not weight.passing
            if weight.replaces and weight.pending and not direct:
                self._overwrite(weight)
            record.reached += 1
            record.backward, weight.reached_time, weight.direct = site, time, direct
            if not direct:
                weight.lost = weight.lost if weight.backward_path == path else 0
                weight.backward_path = path
                weight.pending += 1
            if not self.looking:
                weight.gradient = None
                self.doubtful |= record.zero.looks < 2 and record.standing == "registered"
        if self.looking:
            sizes = self._readings.ask("largest", [gradient for _, _, gradient in reached])
            self._readings.then(partial(self._measure, [weight for _, weight, _ in reached], sizes))
            self.gradients.update((weight, gradient) for _, weight, gradient in reached)
        return [(tensor, weight) for tensor, weight, _ in reached]

    def _overwrite(self, weight: Weight) -> None:
        """A gradient that was read, or that came with the one for some step, as a GAN's does, has served its end."""
        record, wasted = weight.record, max(self.step_time, self.read_time) < weight.reached_time
        record.discarded += 1
        weight.pending, weight.overwritten = 0, weight.overwritten + wasted
        if wasted:
            record.overwritten_from, record.overwritten_at = record.backward, self._evidence.last_backward

    def note_overwritten(self, weight: Weight) -> None:
        if weight.replaces and not weight.may_add:
            self.note(weight.record.overwritten, weight.overwritten > 0)
            weight.record.batches_lost = weight.overwritten or weight.record.batches_lost

    def gradient_read(self, weight: Weight) -> None:
        weight.gradient_read, self.read_time = True, self._evidence.time
        if weight.pending and not weight.held and weight.read_time < weight.reached_time:  # for an update by hand
            self.note_overwritten(weight)
            weight.overwritten, weight.read_time = 0, self._evidence.time

    def _measure(self, weights: list[Weight], readings: list[Reading]) -> None:
        sizes = [(weight, reading.value) for weight, reading in zip(weights, readings, strict=True)]
        peak = max((size for _, size in sizes if size is not None and math.isfinite(size)), default=0.0)
        for weight, size in sizes:
            weight.gradient, record = size, weight.record
            if size is None:
                continue
            self.watch(record.overflow, not math.isfinite(size))
            weight.fed_since_mark |= size != 0
            if math.isfinite(size):
                self.watch(record.zero, size == 0)
                self.doubtful |= record.zero.undecided
                record.gradient = max(record.gradient, size)
                record.relative_gradient = max(record.relative_gradient, size / peak if size else 0.0)

    def note_changes(self) -> None:
        """At the end, for what has been written since the last look."""
        for tensor, weight in self._registry.taking_part():
            if not weight.record.changed and weight.mark is not None and (now := self._probes.fingerprint(tensor)):
                weight.record.changed = not now.same(weight.mark)

    def mark_newcomers(self) -> None:
        """Whether a weight takes part may only show in its first backward."""
        new = [pair for pair in self._registry.taking_part() if pair[1].mark is None]
        marks = self._readings.ask("fingerprint", [tensor for tensor, _ in new])

        def mark() -> None:
            for (_, weight), reading in zip(new, marks, strict=True):
                weight.mark, weight.mark_time = reading.value, self._evidence.time - 1
                weight.born_non_finite = weight.mark is not None and bool(np.isinf(weight.mark.values).any())

        self._readings.then(mark)

    def after_backward(self) -> None:
        self._before, self.gradients = {}, {}

    def note_dry(self) -> None:
        """After an update by hand: the weights that no optimizer holds and that it had no gradient for."""
        for tensor, weight in self._registry.weights.items():
            if weight.listed and not weight.held and tensor.requires_grad:
                self.watch(weight.record.dry, weight.reached_time <= weight.stepped_time)
                weight.stepped_time = self._evidence.time

    def updated_by_hand(self, weight: Weight, empty: bool) -> None:
        if weight.gradient and weight.reached_time == self._evidence.time:
            self.note_cleared(weight, empty, self.cleared_since_backward())

    def note_cleared(self, weight: Weight, cleared: bool, by: Where | None) -> None:
        self.note(weight.record.cleared, cleared)
        if cleared and by is not None:
            weight.record.cleared_at = by.site()

    def consume(self, weight: Weight, size: float) -> None:
        if weight.carry is not None:
            self.note(weight.record.carried, weight.carry and not weight.direct)
            self.doubtful |= 0 < weight.record.carried.span < 10  # it only shows in steps in a row
        weight.consumed, weight.carry = size, None

    def note_fed(self, weight: Weight, move: float, changed: bool) -> None:
        record = weight.record
        record.fed += 1
        record.moved += changed
        record.moved_time = self._evidence.time if changed else record.moved_time
        record.largest_move = max(record.largest_move, move)
        self.note(record.still, not changed)
