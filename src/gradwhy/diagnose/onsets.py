"""The step at which a finding began, to be marked on the loss curve."""

from collections.abc import Callable

from gradwhy import catalogue
from gradwhy.diagnose import divergence, progress
from gradwhy.diagnose.context import Context
from gradwhy.diagnose.progress import Progress
from gradwhy.evidence import Parameter, Site, Streak
from gradwhy.findings import Finding

# The symptom of each code whose rule may leave `since` out.
_SYMPTOMS: dict[str, Callable[[Parameter], Streak]] = {
    "grad-accumulating": lambda p: p.not_cleared,
    "grad-cleared": lambda p: p.partly_cleared,
    "grad-overwritten": lambda p: p.overwritten,
    "update-lost": lambda p: p.unchanged,
    "zero-gradient": lambda p: p.zero,
}
_BUILT_IN = catalogue.LINKS["model"]  # to the model, before it is trained


def of(context: Context, finding: Finding) -> int | None:
    """None if the evidence does not say."""
    if finding.since:
        return finding.since
    evidence, found = context.evidence, context.named_in(finding)
    streaks = list(map(_SYMPTOMS[finding.code], found)) if finding.code in _SYMPTOMS else []
    if finding.code == "clipping-ineffective":
        streaks = [clipping.idle for clipping in evidence.clippings or () if clipping.site == finding.site]
    if step := min((streak.first_step if streak.holds else 0 for streak in streaks), default=0):
        return step
    if finding.code in catalogue.LINKS["loss"]:
        sites, curves = finding.sites, progress.of(evidence)
        return _of_loss(finding, [each for each in curves if any(site in sites for site in _sites(each))] or curves)
    if finding.code == "inert-loss-term":
        terms = [term for term in evidence.inert_terms or () if finding.site in (term.blocker.site, term.added_at)]
        return 0 if any(term.seen == term.last_trace for term in terms) else None  # it was in every trace
    if streaks or (finding.stuck and found) or finding.code in _BUILT_IN:
        return _start(context, found)
    return None


def _sites(each: Progress) -> list[Site]:
    parts = [each.curve.site, *(c.site for c in each.criteria), *(b.site for b in each.objective.broadcasts)]
    return list(filter(None, parts))


def _of_loss(finding: Finding, curves: list[Progress]) -> int | None:
    """Where a loss that stayed up there first exploded, and else where it was first computed."""
    if finding.code == "not-improving":
        for each in curves:
            if each.points and each.end > (limit := divergence.EXPLODED * each.start) > 0:
                return next((point.step for point in each.points if point.high > limit), None)
    if finding.code == "loss-broadcast":  # it depends on shapes, which may differ between the curves of one line
        curves = [each for each in curves if each.objective.broadcasts]
    return min((each.curve.series.first_step for each in curves), default=None)


def _start(context: Context, found: list[Parameter]) -> int:
    """Of their model's training, which need not be the first in the run."""
    models = {p.model for p in found} - {None}
    own = {p.id for p in context.evidence.parameters.values() if p.model in models}
    curves = context.evidence.curves or ()
    return min((curve.series.first_step for curve in curves if own.intersection(curve.parameters)), default=0)
