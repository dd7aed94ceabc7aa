"""Tell the tracker of the moves that the fast path has taken.

One cycle goes through the tracker's own code. What that adds to each count and time is then added once more for every
further cycle, so the evidence is what it would have been, at a cost that does not grow with their number.
"""

import itertools
from collections.abc import Iterator, Sequence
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
    moves = list(itertools.islice(itertools.cycle(cycle), len(taken)))
    passes = sum(isinstance(move, Pass) for move in moves)
    non_finite.note_finite_losses(passes)
    loop.count_passes(-passes)
    loop.count_update(-sum(isinstance(move, Update) and move.is_first for move in moves))
    _book_values(loop, curves, non_finite, moves, taken)
    times, rest = divmod(len(taken), len(cycle))
    counters = list(_counters(loop, cycle)) if times > 1 else []
    before = [[getattr(owner, name) for name in names] for owner, names in counters]
    for move in cycle if times else ():
        _repeat(loop, curves, move)
    for (owner, names), values in zip(counters, before, strict=True):
        for name, old in zip(names, values, strict=True):
            if (new := getattr(owner, name)) != old:
                setattr(owner, name, new + (new - old) * (times - 1))
    for move in cycle[:rest]:
        _repeat(loop, curves, move)


def _book_values(
    loop: BaseObserver, curves: TorchCurves, non_finite: TorchNonFinite, moves: list[Move], taken: list[Any]
) -> None:
    step, unread = loop.evidence.steps, []
    for move, value in zip(moves, taken, strict=True):
        if isinstance(move, Update):
            step += move.is_first
            for line in move.lines:
                line.record.series.points[-1].add_rate(value)
        elif isinstance(move, Pass) and move.line is not None:
            if isinstance(value, float):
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
