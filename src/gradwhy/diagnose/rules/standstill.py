"""A run that trained, and in which no parameter learned, has an error."""

from collections.abc import Iterator

from gradwhy.diagnose import ranking, status
from gradwhy.diagnose.context import SHORT_RUN, Context
from gradwhy.findings import Finding, Report

_STANDING = ("stuck", "decay-only")
_MAY_HAVE_LEARNED = ("learning", "not-observed")


def unexplained(context: Context) -> Iterator[Finding]:
    """The last rule: no other found why nothing moves. A run that was cut short may still be in its warm-up."""
    stopped = context.explained & context.stopped
    if context.cut_short or context.evidence.steps < SHORT_RUN or stopped or not _can_tell(context):
        return
    statuses = {p.id: status.of(context, p) for p in context.parameters}
    found = [p for p in context.open() if statuses[p.id] in _STANDING and context.should_learn(p)]
    if found and not context.anything_moved and not any(state in _MAY_HAVE_LEARNED for state in statuses.values()):
        first, fed = found[0], any(p.gradient for p in found)
        note, fix = context.unseen(0)
        yield context.finding(
            "update-lost" if fed else "zero-gradient",
            "error",
            found,
            next((holder.step_site for holder in context.holders(first) if fed), first.backward),
            f"no {'update' if fed else 'gradient'} reaches {context.share(found)}, and the cause was not seen",
            fix,
            notes=[note],
        )


def escalate(report: Report, contexts: list[Context]) -> None:
    """What is sometimes meant for a part of a model is not meant for all of it."""
    standing = [p for p in report.parameters if p.status in _STANDING]
    if report.has_error or any(p.status in _MAY_HAVE_LEARNED for p in report.parameters):
        return
    if any(p.excused for p in standing) or not any(map(_can_tell, contexts)):
        return
    names = {p.name for p in standing}
    causes = [f for f in report.findings if f.level == "warning" and f.stuck and names & set(f.parameters)]
    waiting = names - {name for finding in causes for name in finding.parameters}
    if causes and not (waiting and any(context.cut_short for context in contexts)):  # for a warm-up to end, it may be
        causes[0].level = "error"
        report.findings = ranking.ranked(report.findings)


def _can_tell(context: Context) -> bool:
    evidence = context.evidence
    converged = context.converged or all(p.satisfied for p in context.parameters if p.reached and p.trainable)
    at_rest = converged and any(p.reached for p in context.parameters)
    return bool(evidence.time) and not (context.too_early or at_rest or evidence.failures or evidence.unsupported)
