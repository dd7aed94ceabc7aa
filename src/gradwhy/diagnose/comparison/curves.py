"""From which step two runs have other losses, or other rates."""

import bisect
import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise

from gradwhy.diagnose.comparison.side import Side, ratio, was, weight_by_ratio
from gradwhy.findings import Difference
from gradwhy.text.words import count, figure

APART = 0.15  # of the good run's loss at that step, and as much again of a tenth of its start
NOISES = 3
IN_A_ROW = 4  # stretches
OTHER_RATE = 1.25

Stretch = tuple[int, list[float], list[float]]  # its first step, and what each run has in it


def _stretches(good: Side, bad: Side, field: str) -> list[Stretch]:
    """Each run has merged its points in its own way, so they are put together up to the steps that both have."""
    if good.loss is None or bad.loss is None:
        return []
    ends, found = sorted(set(good.loss.steps) & set(bad.loss.steps)), []
    for start, end in pairwise([-1, *ends]):
        old, new = (_between(loss.steps, getattr(loss, field), start, end) for loss in (good.loss, bad.loss))
        found += [(start + 1, old, new)] if old and new else []
    return found


def _between(steps: list[int], values: Sequence[float | None], start: int, end: int) -> list[float]:
    chosen = values[bisect.bisect_right(steps, start) : bisect.bisect_right(steps, end)]
    return [value for value in chosen if value is not None]


def _means(good: Side, bad: Side) -> list[tuple[int, float, float]]:
    return [(step, sum(old) / len(old), sum(new) / len(new)) for step, old, new in _stretches(good, bad, "values")]


def alike_until(good: Side, bad: Side) -> int:
    """With one seed, the very same losses show that nothing has differed in effect."""
    return next((step for step, old, new in _means(good, bad) if not math.isclose(old, new, rel_tol=1e-5)), 0)


def parting(good: Side, bad: Side) -> int | None:
    means = _means(good, bad)
    if good.loss is None or not means:
        return None
    gaps, alike = [new - old for _, old, new in means], alike_until(good, bad)
    jumps = [
        abs(after - before) for before, after in pairwise(old for _, old, _ in means) if math.isfinite(after - before)
    ]
    apart = []
    for index, (gap, (_, old, new)) in enumerate(zip(gaps, means, strict=True)):
        noise = statistics.median(jumps[max(index - 8, 0) : index + 8] or [0.0]) * (alike < 2)
        margin = APART * (abs(old) + abs(good.loss.start) / 10) + NOISES * noise / math.sqrt(IN_A_ROW)
        apart.append(math.isfinite(old) != math.isfinite(new) or abs(gap) > margin)
    starts = range(len(apart) if math.isnan(gaps[-1]) else max(len(apart) - IN_A_ROW + 1, 1))
    found = next((means[index][0] for index in starts if all(apart[index : index + IN_A_ROW])), None)
    return None if found is None else min(found, alike or found)


def differences(good: Side, bad: Side, parts_at: int | None) -> Iterator[Difference]:
    rates = [(step, max(old), max(new)) for step, old, new in _stretches(good, bad, "rates")]
    others = [each for each in rates if ratio(each[1], each[2]) > OTHER_RATE]
    factors = [new / old if old else math.inf for _, old, new in rates if old or new]
    if others and ratio(min(factors), max(factors)) > OTHER_RATE:  # not merely the same schedule at another height
        _, old, new = max(others, key=lambda each: min(ratio(each[1], each[2]), 100.0))
        start = next(
            step
            for step, old, new in rates
            if ratio(new / old if old else math.inf, factors[0]) > 1.05 or step == others[-1][0]
        )
        site = next((each.rate_site for each in bad.evidence.optimizers if each.rate_site), None)
        message = f"the rate takes another course: it comes to {new:.3g}, where it was {old:.3g}"
        yield Difference("schedule", message, start, site, weight_by_ratio(old, new, 45, 88))
    if parts_at is not None and good.loss and bad.loss:
        _, old, new = _means(good, bad)[-1]
        now, then = ("NaN" if math.isnan(value) else figure(value) for value in (new, old))
        last = min(good.loss.steps[-1], bad.loss.steps[-1])
        yield Difference("loss", f"the curves part: by step {last:,} it is {was(now, then)}", parts_at, weight=12)
    if good.report.run.ending != bad.report.run.ending or good.report.run.exception != bad.report.run.exception:
        now, then = (
            " ".join(filter(None, [run.ending, run.exception, run.signal])) for run in (bad.report.run, good.report.run)
        )
        yield Difference("setup", f"the run's ending is {was(f'`{now}`', f'`{then}`')}", None, bad.report.run.site, 11)
    if good.report.steps != bad.report.steps:
        yield Difference(
            "setup", f"it took {count(bad.report.steps, 'step')}, and {good.report.steps:,} before", None, weight=10
        )
