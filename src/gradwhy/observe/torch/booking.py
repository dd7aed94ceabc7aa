"""Tell the tracker of the moves that the fast path has taken.

One cycle goes through the tracker's own code. What that adds to each count and time is then added once more for every
further cycle, so the evidence is what it would have been, at a cost that does not grow with their number.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradwhy.observe.observer import BaseObserver
from gradwhy.observe.torch.collectors.curves import TorchCurves
from gradwhy.observe.torch.collectors.nonfinite import TorchNonFinite
from gradwhy.observe.torch.cycle import Move, Pass, Update

_OF_A_STREAK = ("samples", "hits", "count", "until")
_OF_A_WEIGHT = ("reached_time", "reached_step", "stepped_time", "updates", "left_over", "pending")


def book(
    loop: BaseObserver, curves: TorchCurves, non_finite: TorchNonFinite, cycle: Sequence[Move], taken: list[Any]
) -> None:
    """`taken` has the loss or the rate of each. The loop has counted them as they came."""
    times, rest = divmod(len(taken), len(cycle))
    counts = [(move, times + (index < rest)) for index, move in enumerate(cycle)]
    passes = sum(count for move, count in counts if isinstance(move, Pass))
    non_finite.note_finite_losses(passes)
    loop.count_passes(-passes)
    loop.count_update(-sum(count for move, count in counts if isinstance(move, Update) and move.is_first))
    _book_values(loop, curves, non_finite, cycle, taken)
    counters = list(_counters(loop, cycle)) if times > 1 else []
    before = [_reader(names)(owner) for owner, names in counters]
    for move in cycle if times else ():
        _repeat(loop, curves, move)
    for (owner, names), values in zip(counters, before, strict=True):
        for name, old, new in zip(names, values, _reader(names)(owner), strict=False):
            if new != old:
                setattr(owner, name, new + (new - old) * (times - 1))
    for move in cycle[:rest]:
        _repeat(loop, curves, move)


@functools.cache
def _reader(names: tuple[str, ...]) -> Callable[[Any], tuple[int, ...]]:
    return operator.attrgetter(*names, names[0])  # for a single name it would give no tuple


def _book_values(
    loop: BaseObserver, curves: TorchCurves, non_finite: TorchNonFinite, cycle: Sequence[Move], taken: list[Any]
) -> None:
    step, unread = loop.evidence.steps, []
    for move, value in zip(itertools.cycle(cycle), taken):
        if type(move) is Update:
            step += move.is_first
            for line in move.lines:
                line.record.series.points[-1].add_rate(value)
        elif type(move) is Pass and move.line is not None:
            if type(value) is float:
                move.line.record.series.add(step, value)
            else:
                move.line.record.series.at(step)
                unread.append((move, step, value))
    if unread:
        curves.add_later([(move.line, step, loss) for move, step, loss in unread])
        non_finite.check_later([loss for *_, loss in unread], unread[0][0].where, [step for _, step, _ in unread])


def _repeat(loop: BaseObserver, curves: TorchCurves, move: Move) -> None:
    if isinstance(move, Pass):
        loop.repeat_backward(move.where, move.before, move.reached)
        curves.repeat(move.line)
    elif isinstance(move, Update):
        loop.stepping.repeat(move.state, move.held, move.gradients)
        curves.repeat_step()


def _counters(loop: BaseObserver, cycle: Sequence[Move]) -> Iterator[tuple[Any, tuple[str, ...]]]:
    passes = [move for move in cycle if isinstance(move, Pass)]
    updates = [move for move in cycle if isinstance(move, Update)]
    yield loop.evidence, ("time", "backwards", "steps")
    yield loop, ("update_time",)
    yield loop.tracker, ("step_time", "served_time")
    for weight in {
        *(weight for move in passes for weight, _ in move.before),
        *(w for move in updates for w in move.held),
    }:
        yield weight, _OF_A_WEIGHT
        yield weight.record, ("reached", "reached_steps", "discarded")
        yield weight.record.no_gradient, _OF_A_STREAK
    for line in {move.line for move in passes if move.line}:
        yield line, ("last_step",)
        yield line.record, ("passes", "steps", "ended")
    for state in {move.state for move in updates}:
        yield state, ("backwards",)
        yield state.record, ("steps", "time")
        yield state.record.unfed, ("samples",)
        for rate in (group.relative_rate for group in state.record.groups):
            yield rate, ("samples",)
            yield from ((streak, _OF_A_STREAK) for streak in rate.streaks.values())
