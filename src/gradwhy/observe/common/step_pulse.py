"""The pulse at an optimizer's step: which gradients it is about to use, and what it does to the values."""

import math
from typing import NamedTuple

from gradwhy.evidence import Evidence
from gradwhy.observe.common.probes import Fingerprint, Tensor
from gradwhy.observe.common.pulse import Pair, Pulse
from gradwhy.observe.common.readings import Readings
from gradwhy.observe.common.registry import Weight
from gradwhy.observe.sites import Where

HALF_PRECISION = ("float16", "bfloat16")
SLIGHT = 1e-5  # a move, of the largest element, below which it matters how many elements moved


class _AtStep(NamedTuple):
    """As it stood when the step began. A gradient's size may only come later."""

    weight: Weight
    empty: bool
    fresh: bool
    unreached: bool
    lost: int
    whole_cycle: bool
    cleared_by: Where | None


class StepPulse:
    def __init__(self, evidence: Evidence, pulse: Pulse, readings: Readings) -> None:
        self._evidence = evidence
        self._pulse = pulse
        self._readings = readings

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
        pulse, time, any_fed = self._pulse, self._evidence.time, False
        leaves = [(t, w, t.grad) for t, w in pairs if t.requires_grad and t.is_leaf]
        freshness = [w.reached_time > last_step and not (w.direct and gradient is None) for _, w, gradient in leaves]
        if pulse.looking:
            self._look(leaves, freshness)
        for (_, weight, gradient), fresh in zip(leaves, freshness, strict=True):
            fed = fresh or (weight.external and gradient is not None)
            any_fed |= fed
            pulse.surprised |= fresh and gradient is None and not weight.record.cleared.count
            if fresh and weight.replaces:
                pulse.note_overwritten(weight)
            if not fed or weight.record.dry.count:
                pulse.watch(weight.record.dry, not fed)
            else:
                weight.record.dry.looks += 1
        for _, weight in pairs:
            weight.pending = weight.lost = weight.overwritten = 0
            weight.stepped_time = time
            weight.updates += 1
        return any_fed

    def _look(self, leaves: list[tuple[Tensor, Weight, Tensor | None]], freshness: list[bool]) -> None:
        time = self._evidence.time
        sizes = self._readings.ask("largest", [gradient for _, _, gradient in leaves])
        states = [
            _AtStep(
                weight,
                gradient is None,
                fresh,
                weight.reached_time <= weight.stepped_time,
                weight.lost,
                self._pulse.look_since < time - 1 or weight.stepped_time == time - 1,
                self._pulse.cleared_since_backward(),
            )
            for (_, weight, gradient), fresh in zip(leaves, freshness, strict=True)
        ]

        def judge() -> None:
            for state, size in zip(states, sizes, strict=True):
                self._judge_gradient(state, 0.0 if state.empty else size.value)

        self._readings.then(judge)

    def _judge_gradient(self, state: _AtStep, size: float | None) -> None:
        pulse, weight, record = self._pulse, state.weight, state.weight.record
        if not state.fresh and size and size != weight.step_gradient and state.unreached and not weight.passed_over:
            weight.external = weight.external or not record.reached
        if weight.external and size is not None and math.isfinite(size):
            record.gradient = max(record.gradient, size)
        weight.step_gradient = size
        for blocker in weight.latest_blockers:
            blocker.before_step += blocker.time == self._evidence.time
        if state.fresh and not weight.direct and size is not None:
            if weight.gradient:
                pulse.note_cleared(weight, size == 0, state.cleared_by)
            if size and (state.lost or state.whole_cycle):
                pulse.note(record.partly_cleared, bool(state.lost) and not weight.external)
                record.batches_lost = state.lost or record.batches_lost
            if size:
                pulse.consume(weight, size)

    def settle(self, pairs: list[Pair], rates: list[float | None], custom: bool) -> None:
        """What a step did to the values. Stock optimizers skip a `.grad` of None; a `custom` one may not."""
        gradients = [tensor.grad for tensor, _ in pairs]
        values = self._readings.ask("fingerprint", [tensor for tensor, _ in pairs])
        doubtful = (w.record.largest_move <= SLIGHT or w.record.dtype in HALF_PRECISION for _, w in pairs)
        samples = self._readings.ask(
            "sample", [g if wanted else None for g, wanted in zip(gradients, doubtful, strict=True)]
        )
        skipped = [gradient is None and not custom for gradient in gradients]
        for _, weight in pairs:
            weight.settled_time = self._evidence.time

        def judge() -> None:
            for pair, rate, now, sample, skip in zip(pairs, rates, values, samples, skipped, strict=True):
                self._judge_move(pair, rate, now.value, sample.value, skip)

        self._readings.then(judge)

    def _judge_move(
        self, pair: Pair, rate: float | None, now: Fingerprint | None, sample: Tensor, skipped: bool
    ) -> None:
        (tensor, weight), pulse = pair, self._pulse
        record, start = weight.record, weight.before_step or weight.mark
        weight.after_step, weight.before_step, weight.step_moved = now, None, False
        if start is None or now is None:
            return
        pulse.check_finite(tensor, weight, now, first=False)
        changed = not now.same(start)
        record.changed |= changed
        size = weight.step_gradient if tensor.requires_grad and not record.dry.count else 0.0
        if size and math.isfinite(size):
            if rate != 0 or changed:
                weight.step_moved = changed
                pulse.note_fed(weight, _move(weight, start, now, sample), changed)
                pulse.note(record.coasting, False)
        elif changed and skipped:
            record.written += 1
        elif size == 0:
            pulse.note(record.coasting, changed)
            record.coasted_frozen += changed and not tensor.requires_grad


def _move(weight: Weight, start: Fingerprint, now: Fingerprint, gradient: Tensor) -> float:
    record = weight.record
    if record.largest_move > SLIGHT and record.dtype not in HALF_PRECISION:
        return 0.0  # it is known to be able to move, and that is all that the figure is for
    move = now.move_from(start)
    if gradient is None or gradient.shape != now.values.shape or not gradient.any():
        record.moved_share = max(record.moved_share, float(not now.same(start)))
        return move or float(not now.same(start))  # the sample missed a sparse gradient, so the checksum decides
    record.moved_share = max(record.moved_share, float((now.values != start.values)[gradient != 0].mean()))
    return move
