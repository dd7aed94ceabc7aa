"""Each weight's state: always which ones a backward reaches, and on sampled steps their gradients and moves."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gradwhy.evidence import Evidence, Parameter, Streak
from gradwhy.observe.measure import SUM_BOUNDS, Fingerprint, Tensor, bounds_above, largest_in
from gradwhy.observe.readings import Reading, Readings
from gradwhy.observe.registry import Registry, Weight
from gradwhy.observe.source import sites
from gradwhy.observe.source.sites import CallStack

Pair = tuple[Tensor, Weight]

HALF_PRECISION = ("float16", "bfloat16")
SLIGHT = 1e-5  # a move, of the largest element, below which it matters how many elements moved


class _AtStep(NamedTuple):
    """As it stood when the step began. A gradient's size may only come later."""

    weight: Weight
    empty: bool
    fresh: bool
    unreached: bool
    passes: int
    lost: int
    whole_cycle: bool
    cleared_by: CallStack | None


class Tracker:
    def __init__(self, evidence: Evidence, registry: Registry, readings: Readings) -> None:
        self._readings = readings
        self._evidence = evidence
        self._registry = registry
        self._measures = registry.measure
        self.sampling = False
        self.wants_trace = False  # a symptom has begun that a trace should explain
        self.wants_sample = False  # another sample is needed, as at a weight that was never measured
        self.step_time = 0  # of any optimizer's last step
        self.served_time = 0  # of the last step that a backward has followed
        self.read_time = 0  # of the last backward whose gradients the user's code read
        self.clearing_all = False
        self.spoilt = False  # the last gradients were not finite, so that it was right to throw them away
        self.ending = False  # no forward pass follows the last step, so nothing has had the chance to undo it
        self.gradients: dict[Weight, Tensor] = {}  # of the backward in progress
        # Gradients and their versions when it began, if a backward is only reported once it is under way.
        self.known_before: dict[Weight, tuple[Tensor | None, int]] = {}
        self.taken: list[Pair] = []  # that it may reach without leaving a sign in `.grad`
        self.sampling_since = 0
        self._cleared_by: CallStack | None = None
        self._cleared_time = 0
        self._before: dict[Weight, tuple[Tensor, Tensor | None, int]] = {}
        self._path: Hashable = None
        self._sentinel: Weight | None = None
        self._sentinel_value: Fingerprint | None = None
        self._sentinel_version = 0
        self._sentinel_hides = False  # it is updated through `.data`, which leaves its version alone

    def note(self, streak: Streak, seen: bool) -> None:
        streak.note(seen, self._evidence.time, self._evidence.steps)

    def _watch(self, streak: Streak, seen: bool) -> None:
        """Note a symptom whose cause only a trace can show."""
        if not (seen or streak.count):
            streak.samples += 1
            return
        was_unusual = streak.count >= 2 and streak.unusual
        self.note(streak, seen)
        self.wants_trace |= streak.count == 1 and not streak.longest and seen
        self.wants_trace |= streak.count >= 2 and streak.unusual and not was_unusual

    def newly_zero(self) -> bool:
        streaks = (weight.record.zero for _, weight in self._registry.weights.items())
        return any(streak.count and not streak.always for streak in streaks)

    def clearing(self, where: CallStack | None = None) -> None:
        self._cleared_by, self._cleared_time = where or sites.here(), self._evidence.time

    def _cleared_since_backward(self) -> CallStack | None:
        return self._cleared_by if self._cleared_time == self._evidence.time else None

    def gradient_assigned(self, weight: Weight, value: Tensor | None) -> None:
        if value is None:
            self.clearing()
        elif weight.home is None:
            weight.external = bool(self._measures.largest(value)) if self.sampling else weight.external
            if not weight.external:
                self.clearing()

    def compare(self, traced: bool) -> bool:
        """With the values at the last backward. Returns whether code other than an optimizer updated a weight."""
        if not self.sampling:
            return self._sentinel_moved()
        self._readings.fetch()
        pairs = self._registry.taking_part()
        by_hand = [weight for tensor, weight in pairs if self._compare_one(tensor, weight, traced)]
        if by_hand:
            self._sentinel = min(by_hand, key=lambda weight: math.prod(weight.record.shape))
        self._sentinel_value = self._sentinel.mark if self._sentinel else None
        if self._sentinel and (tensor := self._registry.weights.at(self._sentinel.key)) is not None:
            self._sentinel_hides = (self._sentinel_hides or bool(by_hand)) & (not self._sentinel_written(tensor))
        return bool(by_hand)

    def moved_by_hand(self) -> bool:
        """Whether `compare` would find an update, asked without changing anything."""
        known = [(self._sentinel, self._sentinel_value)] if self._sentinel else []
        if self.sampling:
            known = [(weight, weight.mark) for _, weight in self._registry.taking_part() if weight.fed_since_mark]
        for weight, old in known if self.step_time < self._evidence.time else ():
            if old is not None and (tensor := self._registry.weights.at(weight.key)) is not None:
                if (now := self._measures.fingerprint(tensor)) and not now.same(old):
                    return True
        return False

    def _sentinel_moved(self) -> bool:
        """With no optimizer to count steps, one small weight is read at every backward."""
        if self._sentinel is None or self.step_time == self._evidence.time:
            return False
        tensor = self._registry.weights.at(self._sentinel.key)
        if tensor is not None and self._readings.on_device(tensor):  # reading it would wait for the device
            return self._sentinel_written(tensor) or self._sentinel_hides
        old, self._sentinel_value = self._sentinel_value, None if tensor is None else self._measures.fingerprint(tensor)
        return old is not None and self._sentinel_value is not None and not self._sentinel_value.same(old)

    def _sentinel_written(self, tensor: Tensor) -> bool:
        old, self._sentinel_version = self._sentinel_version, self._measures.version(tensor)
        return old != self._sentinel_version

    def read_ahead(self, roots: list[Tensor]) -> None:
        """All that a backward that is sampled reads before it begins."""
        pairs = [pair for pair in self._registry.weights.items() if self._readings.on_device(pair[0])]
        if pairs:
            self._readings.read_ahead("fingerprint", [tensor for tensor, _ in self._registry.taking_part()])
            gradients = [tensor.grad for tensor, _ in pairs if tensor.is_leaf and tensor.grad is not None]
            self._readings.read_ahead("largest", [*roots, *gradients])
        self._readings.fetch()

    def _compare_one(self, tensor: Tensor, weight: Weight, traced: bool) -> bool:
        record, old, stepped = weight.record, weight.mark, weight.after_step
        now = weight.mark = self._readings.fingerprint(tensor)
        adjacent, fed = weight.mark_time == self._evidence.time - 1, weight.fed_since_mark
        stepped_unseen = weight.held and not adjacent and weight.stepped_time > weight.mark_time
        weight.mark_time, weight.after_step, weight.fed_since_mark = self._evidence.time, None, False
        redrawn, weight.redrawn = weight.redrawn, False
        record.unreadable = now is None and not record.fed
        if now is None:
            return False
        as_stepped = stepped is not None and now.same(stepped)
        if old is None or not as_stepped:
            self._check_finite(tensor, weight, now, first=old is None)
            if record.non_finite and self._is_masked(record, now):
                record.non_finite, weight.born_non_finite = False, True
        if old is None:
            return False
        as_before = now.same(old)
        record.changed |= not as_before
        if stepped is not None:
            record.adjusted += not as_stepped
            # L-BFGS has done its moving before its last backward.
            if weight.step_moved and adjacent and not stepped.same(old) and not self.ending:
                self._watch(record.undone, as_before)
                if traced:
                    self.note(record.redrawn, redrawn)
            elif not as_stepped and not fed:
                record.written += 1
            elif fed and not (weight.step_moved or as_before or as_stepped):
                self._note_fed(weight, now.move_from(old) or 1.0, changed=True)  # the step's result is written later
            return False
        if as_before:
            if fed and not (weight.held and weight.stepped_time > weight.reached_time - 1):
                self.note(record.unchanged, True)
            return False
        weight.lost = weight.lost if stepped_unseen else 0
        if not fed:
            decayed = record.moved_without_gradient.count and not adjacent  # in steps that we did not sample
            between_steps = adjacent and weight.stepped_time < self._evidence.time
            record.written += between_steps or not (record.reached or decayed)
            return False
        if weight.held and not adjacent and weight.stepped_time:
            return False  # steps that we did not sample
        self._note_fed(weight, now.move_from(old) or 1.0, changed=True)
        weight.pending = 0
        if not weight.held and adjacent:
            self._consume(weight, weight.gradient or 0.0)
        return adjacent

    def _check_finite(self, tensor: Tensor, weight: Weight, now: Fingerprint, first: bool) -> None:
        record = weight.record
        if first:
            _note_birth(tensor, weight, now)
        if weight.holds_codes and not tensor.requires_grad:
            return
        if weight.born_non_finite:
            record.non_finite = bool(np.isnan(now.values).any())
        elif record.overflow.count or record.non_finite:
            record.non_finite = not math.isfinite(self._measures.largest(tensor) or 0.0)
        else:
            record.non_finite = not math.isfinite(largest_in(now.values))

    def _is_masked(self, record: Parameter, now: Fingerprint) -> bool:
        """Other code has put in minus infinity, as to rule out a class, and no loss or gradient has suffered."""
        has_suffered = record.overflow.hits or (self._evidence.bad_loss and self._evidence.bad_loss.hits)
        return not has_suffered and now.values.min() == -math.inf and now.values.max() < math.inf

    def start_sampling(self) -> None:
        if not self.sampling:
            for _, weight in self._registry.weights.items():
                weight.consumed, weight.carry, weight.gradient = 0.0, None, None
            self.sampling, self.sampling_since = True, self._evidence.time
            self.compare(traced=False)

    def before_backward(self, where: CallStack) -> None:
        self._path = where.path
        self._before = before = {}
        for tensor, weight in self._registry.weights.items():
            if not (tensor.requires_grad and tensor.is_leaf):
                continue
            if weight.stands_for or weight.taken:
                self.taken += [(tensor, weight)] if weight.taken else []
                continue
            if weight.home is not None and weight.home.accumulates:
                gradient = weight.home.gradient()
            else:
                gradient = tensor.grad
                now = gradient, 0 if gradient is None else self._measures.version(gradient)
                gradient, version = self.known_before.get(weight, now)
                before[weight] = tensor, gradient, version
            if not weight.replaces:
                self._note_start(weight, gradient is None, gradient)

    def _note_start(self, weight: Weight, empty: bool, gradient: Tensor | None = None) -> None:
        weight.emptied |= empty
        if not weight.pending:  # the first backward for a step
            if weight.began_empty and not empty and weight.held:
                weight.left_over += 1
                self.wants_trace |= weight.left_over <= 3  # a GAN's critic has one at every other backward
            weight.began_empty = empty and weight.reached_time > 0
        if self.sampling and (weight.consumed or (weight.pending and weight.gradient)):
            size = 0.0 if gradient is None else self._readings.largest(gradient)
            empty = size == 0
            if weight.consumed and weight.carry is not False and size is not None:
                weight.carry = not empty and (weight.carry or not weight.held or size >= 0.999 * weight.consumed)
        if empty and weight.pending:
            other_step = self.step_time == self._evidence.time - 1
            same_loop = weight.backward_path == self._path and not (other_step or self.spoilt)
            weight.lost = weight.lost + weight.pending if same_loop else 0
            weight.pending = 0
            weight.record.discarded += 1
            if same_loop and self.sampling and self._cleared_by and self._cleared_time == self._evidence.time - 1:
                weight.record.cleared_at = self._cleared_by.site()

    def gradients_before(self) -> tuple[tuple[Weight, bool], ...]:
        """Whether each trainable weight had one when the backward in progress began."""
        return tuple((weight, gradient is not None) for weight, (_, gradient, _) in self._before.items())

    def is_steady(self, weights: set[Weight]) -> bool:
        """Whether all that a backward or a step does to these follows from which of them have gradients."""
        special = any(w.home or w.taken or w.stands_for or w.functional or w.lost for w in weights)
        gaps = any(w.record.no_gradient.count and not w.record.no_gradient.always for w in weights)
        return not (special or gaps or self._sentinel or self.wants_trace or self.wants_sample)

    def is_well(self, weight: Weight) -> bool:
        """Whether an optimizer has been seen to move it, with new gradients, and the last sample found no symptom."""
        record = weight.record
        if not (weight.held and weight.starts_afresh) or record.non_finite or _may_not_move(record):
            return False
        return not any(streak.count for streak in (record.redrawn, *_sampled_streaks(record)))

    def note_learning(self, sizes: dict[Weight, float]) -> None:
        """A glance has found gradients of these sizes, and new values. It counts as a sample without a symptom."""
        peak = max(sizes.values(), default=0.0)
        for weight, size in sizes.items():
            record = weight.record
            record.fed, record.moved, record.moved_time = record.fed + 1, record.moved + 1, self._evidence.time
            record.gradient = max(record.gradient, size)
            record.relative_gradient = max(record.relative_gradient, size / peak)
            for streak in _sampled_streaks(record):
                streak.samples += 1

    def repeat_backward(
        self, where: CallStack, before: Sequence[tuple[Weight, bool]], reached: Sequence[Weight]
    ) -> None:
        self._path = where.path
        for weight, has_gradient in before:
            self._note_start(weight, not has_gradient)
        self._count([(None, weight) for weight in reached], direct=False)

    def collect(self, weights: list[Weight] | None = None) -> list[Pair]:
        """Those that the backward in progress has reached so far. Accumulating in place raises a gradient's version."""
        reached = []
        for weight in list(self._before) if weights is None else weights:
            if (before := self._before.pop(weight, None)) is not None:
                tensor, old, version = before
                gradient = tensor.grad
                if gradient is not None and (gradient is not old or self._measures.version(gradient) != version):
                    reached.append((tensor, weight, gradient))
        return self.deliver(reached, direct=False)

    def pass_over(self, weight: Weight) -> None:
        """The backward in progress wrote to its gradient, and still did not reach it."""
        self._before.pop(weight, None)
        weight.passed_over = True

    def deliver(self, reached: list[tuple[Tensor, Weight, Tensor]], direct: bool) -> list[Pair]:
        pairs = [(tensor, weight) for tensor, weight, _ in reached]
        self._count(pairs, direct)
        if self.sampling:
            sizes = self._readings.ask("largest", [gradient for _, _, gradient in reached])
            self._measure_later([weight for _, weight in pairs], sizes)
            self.gradients.update((weight, gradient) for _, weight, gradient in reached)
        return pairs

    def deliver_taken(self, sizes: dict[Weight, Reading]) -> list[Pair]:
        """Gradients that were measured as they arrived. Those that then stayed in `.grad` have been delivered."""
        missed = [weight for weight in sizes if weight.reached_time < self._evidence.time]
        pairs = [(tensor, w) for w in missed if (tensor := self._registry.weights.at(w.key)) is not None]
        for tensor, weight in pairs:
            weight.taken = weight.home is None or not weight.home.accumulates
            self._count([(tensor, weight)], direct=weight.taken)
        if self.sampling:
            self._measure_later(missed, [sizes[weight] for weight in missed])
        return pairs

    def _count(self, reached: list[Pair], direct: bool) -> None:
        time, path, site = self._evidence.time, self._path, self._evidence.last_backward
        for tensor, weight in reached:
            record = weight.record
            if not weight.listed:
                self._registry.publish(tensor, weight)
                self._registry.changed |= not weight.passing
            if weight.replaces and weight.pending and not direct:
                self._overwrite(weight)
            record.reached += 1
            record.reached_steps += weight.reached_step != self._evidence.steps
            weight.reached_step = self._evidence.steps
            record.backward, weight.reached_time, weight.direct = site, time, direct
            if not direct:
                weight.lost = weight.lost if weight.backward_path == path else 0
                weight.backward_path = path
                weight.pending += 1
            if not self.sampling:
                weight.gradient = None
                self.wants_sample |= record.zero.samples < 2 and record.registration == "registered"

    def _overwrite(self, weight: Weight) -> None:
        """A gradient that was read, or that came with the one for some step, as a GAN's does, has served its end."""
        record, wasted = weight.record, max(self.step_time, self.read_time) < weight.reached_time
        record.discarded += 1
        weight.pending, weight.overwritten = 0, weight.overwritten + wasted
        if wasted:
            record.overwritten_from, record.overwritten_at = record.backward, self._evidence.last_backward

    def _note_overwritten(self, weight: Weight) -> None:
        if weight.replaces and not weight.may_add:
            self.note(weight.record.overwritten, weight.overwritten > 0)
            weight.record.batches_lost = weight.overwritten or weight.record.batches_lost

    def gradient_read(self, weight: Weight) -> None:
        weight.gradient_read, self.read_time = True, self._evidence.time
        if weight.pending and not weight.held and weight.read_time < weight.reached_time:  # for an update by hand
            self._note_overwritten(weight)
            weight.overwritten, weight.read_time = 0, self._evidence.time

    def _measure_later(self, weights: list[Weight], readings: list[Reading]) -> None:
        self._readings.then(partial(self._measure, weights, readings, [weight.pending > 1 for weight in weights]))

    def _measure(self, weights: list[Weight], readings: list[Reading], accumulated: list[bool]) -> None:
        sizes = [(weight, reading.value) for weight, reading in zip(weights, readings, strict=True)]
        peak = max((size for _, size in sizes if size is not None and math.isfinite(size)), default=0.0)
        for (weight, size), added in zip(sizes, accumulated, strict=True):
            weight.gradient, record = size, weight.record
            if size is None:
                continue
            self._watch(record.overflow, not math.isfinite(size))
            weight.fed_since_mark |= size != 0
            if math.isfinite(size):
                self._watch(record.zero, size == 0)
                self.wants_sample |= record.zero.undecided
                record.gradient = max(record.gradient, size)
                weight.largest_pending = max(size, weight.largest_pending if added else 0.0)
                record.relative_gradient = max(record.relative_gradient, size / peak if size else 0.0)

    def note_changes(self) -> None:
        """At the end, for what has been written since the last sample."""
        for tensor, weight in self._registry.taking_part():
            if not weight.record.changed and weight.mark is not None and (now := self._measures.fingerprint(tensor)):
                weight.record.changed = not now.same(weight.mark)

    def mark_newcomers(self) -> None:
        """Whether a weight takes part may only show in its first backward."""
        new = [pair for pair in self._registry.taking_part() if pair[1].mark is None]
        marks = self._readings.ask("fingerprint", [tensor for tensor, _ in new])

        def mark() -> None:
            for (tensor, weight), reading in zip(new, marks, strict=True):
                weight.mark, weight.mark_time = reading.value, self._evidence.time - 1
                weight.record.unreadable = weight.mark is None and not weight.record.fed
                if weight.mark is not None:
                    _note_birth(tensor, weight, weight.mark)

        self._readings.then(mark)

    def after_backward(self) -> None:
        self._before, self.gradients, self.taken = {}, {}, []

    def note_no_gradient(self) -> None:
        """After an update by hand: the weights that no optimizer holds and that it had no gradient for."""
        free = [w for t, w in self._registry.weights.items() if w.listed and not w.held and t.requires_grad]
        self.note_unstepped(free)
        for weight in free:
            weight.stepped_time = self._evidence.time

    def note_unstepped(self, weights: list[Weight]) -> None:
        for weight in weights:
            self._watch(weight.record.no_gradient, weight.reached_time <= weight.stepped_time)

    def updated_by_hand(self, weight: Weight, empty: bool) -> None:
        if weight.gradient and weight.reached_time == self._evidence.time:
            self._note_cleared(weight, empty, self._cleared_since_backward())

    def _note_cleared(self, weight: Weight, cleared: bool, by: CallStack | None) -> None:
        self._watch(weight.record.cleared, cleared)
        if cleared and by is not None:
            weight.record.cleared_at = by.site()

    def _consume(self, weight: Weight, size: float) -> None:
        if weight.carry is not None:
            self.note(weight.record.not_cleared, weight.carry and not weight.direct)
            self.wants_sample |= 0 < weight.record.not_cleared.span < 10  # it only shows in steps in a row
        weight.consumed, weight.carry = size, None

    def _note_fed(self, weight: Weight, move: float, changed: bool) -> None:
        record = weight.record
        record.fed += 1
        record.moved += changed
        record.moved_time = self._evidence.time if changed else record.moved_time
        record.largest_move = max(record.largest_move, move)
        self.note(record.unchanged, not changed)

    # At an optimizer's step

    def repeat_step(self, held: Sequence[Weight], gradients: Sequence[tuple[Weight, bool]], last_step: int) -> None:
        self._account(held, gradients, self._freshness(gradients, last_step))

    def mark_start(self, pairs: list[Pair], closure: bool) -> None:
        def is_marked(tensor: Tensor, weight: Weight) -> bool:
            time = self._evidence.time
            # Other code may have written to a frozen one, as to an EMA copy.
            return weight.mark_time == time - 1 and weight.settled_time < time and tensor.requires_grad and not closure

        changed = [pair for pair in pairs if not is_marked(*pair)]
        starts = self._readings.ask("fingerprint", [tensor for tensor, _ in changed])

        def mark() -> None:
            for (_, weight), start in zip(changed, starts, strict=True):
                weight.before_step = start.value

        self._readings.then(mark)

    def account(self, pairs: list[Pair], last_step: int) -> bool:
        """What gradients a step is about to use. Returns whether there were any."""
        leaves = [(t, w, w.gradient_for_step(t)) for t, w in pairs if (t.requires_grad or w.functional) and t.is_leaf]
        gradients = [(weight, gradient is not None) for _, weight, gradient in leaves]
        freshness = self._freshness(gradients, last_step)
        if self.sampling:
            self._sample_step(leaves, freshness)
        return self._account([weight for _, weight in pairs], gradients, freshness)

    def _freshness(self, gradients: Sequence[tuple[Weight, bool]], last_step: int) -> list[bool]:
        """One that came with the backward for an earlier step, as a critic's does with the actor's, is rightly gone."""
        if self.step_time < self._evidence.time:
            self.served_time = self.step_time
        return [
            w.reached_time > last_step and (has_one or not (w.direct or w.reached_time <= self.served_time))
            for w, has_one in gradients
        ]

    def _account(self, held: Sequence[Weight], gradients: Sequence[tuple[Weight, bool]], freshness: list[bool]) -> bool:
        time, any_fed = self._evidence.time, False
        for (weight, has_gradient), fresh in zip(gradients, freshness, strict=True):
            fed = fresh or (weight.external and has_gradient and weight.home is None)
            any_fed |= fed
            self.wants_trace |= fresh and not has_gradient and not weight.record.cleared.count
            if fresh and weight.replaces:
                self._note_overwritten(weight)
            self._watch(weight.record.no_gradient, not fed)
        for weight in held:
            weight.starts_afresh, weight.emptied = weight.emptied and not weight.lost, False
            weight.pending = weight.lost = weight.overwritten = 0
            weight.stepped_time = time
            weight.updates += 1
        return any_fed

    def _sample_step(self, leaves: list[tuple[Tensor, Weight, Tensor | None]], freshness: list[bool]) -> None:
        time = self._evidence.time
        sizes = self._readings.ask("largest", [gradient for _, _, gradient in leaves])
        states, cleared_by = [], self._cleared_since_backward()
        for (_, w, gradient), fresh in zip(leaves, freshness, strict=True):
            unreached = w.reached_time <= w.stepped_time
            whole_cycle = self.sampling_since < time - 1 or w.stepped_time == time - 1
            states.append(_AtStep(w, gradient is None, fresh, unreached, w.pending, w.lost, whole_cycle, cleared_by))

        def judge() -> None:
            for state, size in zip(states, sizes, strict=True):
                self._judge_gradient(state, 0.0 if state.empty else size.value)

        self._readings.then(judge)

    def _judge_gradient(self, state: _AtStep, size: float | None) -> None:
        weight, record = state.weight, state.weight.record
        if not state.fresh and size and size != weight.step_gradient and state.unreached and not weight.passed_over:
            weight.external = weight.external or not record.reached
        if state.lost and state.cleared_by and size and size != weight.gradient:
            weight.external = True  # cleared after its last backward too, and filled again, as in private training
        if weight.external and size is not None and math.isfinite(size):
            record.gradient, record.handed_gradient = max(record.gradient, size), True
        weight.step_gradient = size
        if weight.home is not None and size is None:  # all that is known is what backward delivered
            weight.step_gradient = weight.gradient if state.fresh else 0.0
        if state.fresh and weight.gradient is not None:
            self._note_cancelling(weight, weight.gradient, state.passes)
        for blocker in weight.latest_blockers:
            blocker.before_step += blocker.time == self._evidence.time
        if state.fresh and not weight.direct and size is not None:
            if weight.gradient and (state.empty or size or not (weight.home and weight.home.sharded)):
                self._note_cleared(weight, size == 0, state.cleared_by)
            if size and (state.lost or state.whole_cycle):
                self.note(record.partly_cleared, bool(state.lost) and not weight.external)
                record.batches_lost = state.lost or record.batches_lost
            if size:
                self._consume(weight, size)

    def _note_cancelling(self, weight: Weight, size: float, passes: int) -> None:
        """A critic's gradient cancels in its own backward passes, and not in the generator's, which it never uses."""
        record, time, step = weight.record, self._evidence.time, self._evidence.steps
        if passes > 1 and weight.largest_pending:
            between_passes = bounds_above(SUM_BOUNDS, size, weight.largest_pending)
            record.net_gradient_in_step.note([*record.net_gradient.bounds_held(passes), *between_passes], time, step)
        elif weight.cancels_time == weight.reached_time:
            record.net_gradient_in_step.note(record.net_gradient.bounds_held(), time, step)

    def settle(self, pairs: list[Pair], rates: list[float | None], custom: bool) -> None:
        """What a step did to the values. Stock optimizers skip a `.grad` of None; a `custom` one may not."""
        gradients = [weight.gradient_for_step(tensor) for tensor, weight in pairs]
        values = self._readings.ask("fingerprint", [tensor for tensor, _ in pairs])
        wanted = [each if _may_not_move(w.record) else None for each, (_, w) in zip(gradients, pairs, strict=True)]
        samples = self._readings.ask("subset", wanted)
        skipped = [gradient is None and not custom for gradient in gradients]
        for _, weight in pairs:
            weight.settled_time = self._evidence.time

        def judge() -> None:
            for pair, rate, now, sample, skip in zip(pairs, rates, values, samples, skipped, strict=True):
                self._judge_move(pair, rate, now.value, sample.value, skip)

        self._readings.then(judge)

    def _judge_move(self, pair: Pair, rate: float | None, now: Fingerprint | None, sample: Tensor, skip: bool) -> None:
        tensor, weight = pair
        record, start = weight.record, weight.before_step or weight.mark
        weight.after_step, weight.before_step, weight.step_moved = now, None, False
        if start is None or now is None:
            return
        weight.finite_before_step = not record.non_finite
        self._check_finite(tensor, weight, now, first=False)
        changed = not now.same(start)
        record.changed |= changed
        trainable = tensor.requires_grad or weight.functional
        size = weight.step_gradient if trainable and not record.no_gradient.count else 0.0
        if size and math.isfinite(size):
            if rate != 0 or changed:
                weight.step_moved = changed
                self._note_fed(weight, _move(weight, start, now, sample), changed)
                self.note(record.moved_without_gradient, False)
        elif changed and skip:
            record.written += 1
        elif size == 0:
            self.note(record.moved_without_gradient, changed)
            record.moved_while_frozen += changed and not trainable


def _may_not_move(record: Parameter) -> bool:
    return record.largest_move <= SLIGHT or record.dtype in HALF_PRECISION


def _sampled_streaks(record: Parameter) -> tuple[Streak, ...]:
    gradients = record.zero, record.overflow, record.cleared, record.partly_cleared, record.not_cleared
    return *gradients, record.unchanged, record.undone, record.moved_without_gradient


def _move(weight: Weight, start: Fingerprint, now: Fingerprint, gradient: Tensor) -> float:
    record = weight.record
    if not _may_not_move(record):
        return 0.0  # it is known to be able to move, and that is all that the figure is for
    move = now.move_from(start)
    fed = None if gradient is None or gradient.shape != now.values.shape else gradient != 0
    if fed is None or not (count := np.count_nonzero(fed)):
        record.moved_share = max(record.moved_share, float(not now.same(start)))
        return move or float(not now.same(start))  # the sample missed a sparse gradient, so the checksum decides
    record.moved_share = max(record.moved_share, float(np.count_nonzero((now.values != start.values) & fed) / count))
    return move


def _note_birth(tensor: Tensor, weight: Weight, first: Fingerprint) -> None:
    is_finite = math.isfinite(largest_in(first.values))
    weight.born_non_finite = not is_finite and bool(np.isinf(first.values).any())  # as a CRF's forbidden transitions
    weight.holds_codes = not (tensor.requires_grad or weight.record.reached or is_finite)
