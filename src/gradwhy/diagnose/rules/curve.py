"""What the loss curve shows. It is a symptom, so any other finding that explains it comes in its place."""

import math
from collections.abc import Iterator
from itertools import pairwise

from gradwhy.diagnose import divergence, progress
from gradwhy.diagnose.context import SHORT_RUN, Context
from gradwhy.diagnose.progress import GAIN, LONG_ENOUGH, REGRESSIONS, Progress
from gradwhy.evidence import Site
from gradwhy.evidence.losses import Criterion, Curve
from gradwhy.findings import Finding
from gradwhy.text.words import figure

CLIMB = 1.2  # times the start
ENOUGH_SAMPLES = 64
PICKS = ("gather", "getitem")  # of the value of the action that was taken


def _judged(context: Context) -> list[Progress]:
    return [
        each for each in progress.of(context.evidence) if each.points and not (each.says_nothing or each.is_superseded)
    ]


def rising(context: Context, _: list[Curve]) -> Iterator[Finding]:
    """Only for an error of a known kind: any other value may be one that is meant to climb."""
    own = [each for each in progress.of(context.evidence) if each.points and _scores_its_own_output(each)]
    for each in {each.curve.id: each for each in [*_judged(context), *own]}.values():
        signs = {math.copysign(1, c.factor) for c in each.criteria if c.factor}
        trained = any(p.moved and not p.input_like for p in each.weights)
        is_clear = not each.takes_turns or _scores_its_own_output(each)
        if len(signs) != 1 or each.objective.other_terms or not (is_clear and trained):
            continue
        (sign,) = signs
        levels = [sign * progress.mean(each.stretch(part / 4, (part + 1) / 4)) for part in range(4)]
        steady = (
            all(before < after for before, after in pairwise(levels)) and levels[-1] > CLIMB * sign * each.start > 0
        )
        if steady and each.curve.steps >= SHORT_RUN and each.climbs == (sign > 0):
            site, label, fix = _way_up(each, each.criteria[0], sign)
            context.explained.update(p.id for p in context.parameters if p.moved)  # it may go on to overflow
            start, end = (figure(sign * value * each.scale) for value in (each.start, each.end))
            yield context.finding(
                "loss-rising",
                "error" if sign > 0 or not each.is_finite else "warning",
                [],
                site,
                f"the steps make the {_error(each.criteria[0])} larger, from {start} to {end}",
                fix,
                stuck=False,
                label=label,
                related=[(each.criteria[0].site, "this should fall")],
                sure=False,
            )


def _scores_its_own_output(each: Progress) -> bool:
    """A critic's regression, and not an adversary's loss, which is scored by another's last layer."""
    held = {number for optimizer in each.optimizers for number in optimizer.parameters}
    critics = (
        c.op and c.teachers and c.kind in REGRESSIONS and c.head and c.head.weight in held for c in each.criteria
    )
    return bool(each.criteria) and all(critics) and not each.is_superseded


def _error(criterion: Criterion) -> str:
    return "cross-entropy" if criterion.kind in ("cross-entropy", "binary") else "error"


def _way_up(each: Progress, criterion: Criterion, sign: float) -> tuple[Site | None, str, str]:
    if sign < 0:
        if criterion.negated_at is None or criterion.negated_at.library:
            return criterion.site, "this is a log-probability, which should rise", "put a minus sign before it"
        return (
            criterion.negated_at,
            "the sign is flipped here",
            "take the minus sign out: an optimizer makes the loss smaller",
        )
    for optimizer in each.optimizers:
        if any(group.maximizes for group in optimizer.groups):
            return optimizer.built, "`maximize` is true", f"build `{optimizer.name}` without `maximize`"
    by_hand = next((p.updated_at for p in each.weights if p.updated_at), None)
    setter = next((o.rate_site or o.built for o in each.optimizers), None)
    fix = "subtract the gradient, times a rate above 0"
    return by_hand or setter or each.curve.site, "each update goes along the gradient, not against it", fix


def not_improving(context: Context, _: list[Curve]) -> Iterator[Finding]:
    if any(finding.level != "note" for finding in context.findings):
        return
    for each in _judged(context):
        if each.climbs or not each.is_finite or divergence.is_rate_finder(each):
            continue
        if (cause := divergence.lasting(each)) is not None:
            message = f"the loss diverges, from {figure(each.start * each.scale)} to {figure(each.end * each.scale)}"
            yield cause.explain(
                context.finding("not-improving", "warning", [], each.curve.site, message, "", stuck=False)
            )
        elif _is_stuck(context, each.since_relapse):
            yield _stuck(context, each, each.since_relapse)
        elif each.since_relapse is not each and _is_stuck(context, each):
            yield _stuck(context, each, each)


def _is_stuck(context: Context, each: Progress) -> bool:
    steps = min(each.curve.steps, each.points[-1].step + 1 - each.first_step)
    long_enough = steps >= LONG_ENOUGH * (2 if context.cut_short else 1)
    if not (long_enough and each.criteria and each.has_levelled_off) or each.objective.other_terms:
        return False
    rates = [point.rate or 0.0 for point in each.stretch(0.5, 1)]
    warming_up = rates[-1] > 1.5 * rates[0] and rates[-1] == max(rates)
    return not (warming_up or each.is_below_constant) and all(
        _is_no_better(each, criterion) for criterion in each.criteria
    )


def _is_no_better(each: Progress, criterion: Criterion) -> bool:
    scores = each.recent(criterion)
    if len(scores) < 3 or criterion.samples < ENOUGH_SAMPLES or not progress.is_known(criterion, 2 * GAIN):
        return False
    if not criterion.plain or (criterion.factor or 0) <= 0 or (criterion.head and criterion.head.op in PICKS):
        return False
    gain, error = progress.gain(scores)
    return gain + error < 1.5 * GAIN


def _level_since(each: Progress) -> int:
    return next((p.step for p in each.since_relapse.points if p.mean <= each.end + GAIN * abs(each.end)), 0)


def _stuck(context: Context, each: Progress, part: Progress) -> Finding:
    criterion = each.criteria[0]
    scores = part.recent(criterion)
    model, constant = (sum(getattr(s, field) for s in scores) / len(scores) for field in ("model", "constant"))
    if each.constant is not None:
        model, constant = each.end * each.scale, each.constant * each.scale
    hints = []
    largest = max((p.largest_move for p in each.weights), default=1.0)
    rate = each.points[-1].rate
    if (relapse := each.since_relapse) is not each:
        lowest = figure(min(p.mean for p in each.points) * each.scale)
        hints.append(f"the loss had been down to {lowest}: look at what changes near step {relapse.first_step:,}")
    if each.objective.penalties:
        hints.append("a penalty on the weights may drown the rest of the loss")
    if rate and largest < 1e-4:
        hints.append(f"at a rate of {rate:g}, no step moved the last layer by more than {largest:.0e} of its size")
    finding = context.finding(
        "not-improving",
        "warning",
        [],
        criterion.site,
        f"the loss has levelled off at {figure(model)}, and a constant guess gets {figure(constant)}",
        "put `gradwhy check` in front of the script: it tries other rates, standardised data and shuffled labels",
        stuck=False,
        label=f"no better than ignoring the input, after {each.curve.steps:,} steps",
        notes=hints,
        since=_level_since(each),
    )
    if (cause := divergence.before(each, each.points[-1].step)) is not None:
        finding.notes.append(cause.story)
    return finding
