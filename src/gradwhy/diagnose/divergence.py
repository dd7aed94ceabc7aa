"""A loss that explodes, or a rate that jumps, is the cause of the dead units and the NaN that follow."""

import statistics
from itertools import pairwise
from typing import NamedTuple

from gradwhy.diagnose import progress
from gradwhy.diagnose.context import SHORT_RUN, Context
from gradwhy.diagnose.progress import Progress
from gradwhy.evidence import Mark, Site
from gradwhy.findings import Finding
from gradwhy.text.words import figure

EXPLODED = 10  # times the first loss
JUMPED = 10  # times any rate before
UNSCALED = 30  # the size of inputs or targets that are nowhere near standardised
LOOK_BACK = 32  # steps, or a few points if those are longer


class Cause(NamedTuple):
    story: str
    site: Site | None
    label: str
    fix: str
    related: list[Mark]

    def explain(self, finding: Finding) -> Finding:
        """Point a finding at this, and keep its own line as the place where it showed."""
        if self.site is not None:
            showed = [Mark(finding.site, finding.label or "it shows here")] if finding.site else []
            marks = {(m.site.file, m.site.line): m for m in [*showed, *self.related]}
            marks.pop((self.site.file, self.site.line), None)
            finding.site, finding.label, finding.related = self.site, self.label, list(marks.values())
        finding.fix, finding.notes, finding.sure = self.fix, [self.story], False
        return finding


def name_it(context: Context, finding: Finding) -> Finding:
    """For a NaN, or units that have died."""
    for each in sorted(progress.of(context.evidence), key=lambda each: -each.curve.ended):
        if each.points and not each.climbs and (cause := before(each, finding.since)) is not None:
            finding.message = f"training diverges, and then {finding.message}"
            return cause.explain(finding)
    return finding


def before(each: Progress, step: int) -> Cause | None:
    """What went wrong in the steps that led up to this one."""
    width, points = each.curve.series.width, each.curve.series.points
    recent = [p for p in each.points if step - max(LOOK_BACK, 4 * width) <= p.step <= step + width]
    peak = max(recent, key=lambda point: point.high, default=None)
    story = ""
    if peak is not None and peak.high > EXPLODED * each.start > 0:
        start, high = (figure(value * each.scale) for value in (each.start, peak.high))
        story = f"the loss went from {start} up to {high} by step {peak.step:,}"
    highest = 0.0
    for earlier, point in pairwise(points):
        highest = max(highest, earlier.rate or 0.0)
        near = step - max(LOOK_BACK, 4 * width) <= point.step <= step + width
        if near and (point.rate or 0.0) >= JUMPED * highest > 0 and earlier is not points[0]:
            jump = f"the rate jumped from {highest:.3g} to {point.rate:.3g} at step {point.step:,}"
            return _rate(each, ", and ".join(filter(None, [jump, story])), point.step, highest)
    if peak is None or not story:
        return None
    return _scale(each, story, peak.step) or _rate(each, story, peak.step)


def lasting(each: Progress) -> Cause | None:
    """It has exploded, and has neither overflowed nor come back."""
    late, peak = [p.mean for p in each.stretch(0.75, 1)], max(p.high for p in each.points)
    if each.curve.steps < SHORT_RUN // 2 or not peak > EXPLODED**2 * each.start > 0:
        return None
    if not each.criteria or each.objective.other_terms:
        # A term may have been weighted up, or the first loss may have been near 0 by chance.
        lasts = min(late) > EXPLODED**2 * each.start and each.end > EXPLODED**4 * each.start
    else:
        scores = [score for criterion in each.criteria for score in each.recent(criterion)]
        lost = bool(scores) and all(score.model > score.constant for score in scores)
        lost = lost and each.curve.steps >= progress.LONG_ENOUGH and statistics.median(late) > 2 * each.start
        lasts = lost or min(late) > EXPLODED**2 * each.start
    exploded = next(p.step for p in each.points if p.high > EXPLODED * each.start)
    return before(each, exploded) if lasts else None


def is_rate_finder(each: Progress) -> bool:
    """It raises the rate at every step, by orders of magnitude in all."""
    rates = [point.rate for point in each.points if point.rate]
    return len(rates) > 3 and all(1.01 * a < b for a, b in pairwise(rates[1:-1])) and rates[-1] > 1000 * rates[0]


def _rate_site(each: Progress, changed: bool) -> Site | None:
    if each.optimizers:
        return (each.optimizers[0].rate_site if changed else None) or each.optimizers[0].built
    return next((p.updated_at for p in each.weights if p.updated_at), None)


def _rate(each: Progress, story: str, step: int, sound: float | None = None) -> Cause:
    rates = [point.rate for point in each.curve.series.points if point.rate and point.step <= step]
    set_later = bool(rates) and max(rates) > 2 * rates[0]
    if sound:
        fix = f"keep the rate near {sound:.3g}, at which the loss was steady: check what this line works out"
    else:
        lower = f"to {max(rates) / 10:.1g}" if rates else "tenfold"
        fix = f"lower the rate {lower}, and again if it still diverges; a warm-up or gradient clipping also helps"
    label = f"the rate is {max(rates):.3g}" if rates else "the steps are too long"
    return Cause(story, _rate_site(each, set_later), label, fix, [])


def _scale(each: Progress, story: str, step: int) -> Cause | None:
    objective, rate = each.objective, _rate(each, story, step)
    related = [Mark(rate.site, rate.label)] if rate.site else []
    fix = "standardise the {}: subtract their mean, and divide by their standard deviation; or else lower the rate"
    if objective.input_size >= UNSCALED:
        label = f"the inputs are about {figure(objective.input_size)} in size"
        return Cause(story, objective.input_site, label, fix.format("inputs"), related)
    for criterion in each.criteria:
        size = max(-criterion.lowest_target, criterion.highest_target)
        if criterion.kind in progress.REGRESSIONS and size >= 3 * UNSCALED:
            return Cause(story, criterion.site, f"the targets reach {figure(size)}", fix.format("targets"), related)
    return None
