"""What differs between a run that worked and one that does not, with the likeliest reason first."""

from gradwhy.diagnose.comparison import curves, parameters, settings
from gradwhy.diagnose.comparison.side import Side
from gradwhy.evidence import Evidence
from gradwhy.findings import Difference, Report, RunComparison

# These come of something else as often as not.
SYMPTOMS = ("non-finite", "not-improving", "vanishing-gradient", "update-lost")
_TOPICS = {
    "curves": "the losses",
    "inputs": "the inputs",
    "setup": "the versions and devices",
    "schedules": "the schedulers",
}


def compare(names: tuple[str, str], *runs: tuple[list[Evidence], Report]) -> RunComparison:
    good, bad = (Side(*run) for run in runs)
    parts_at = curves.parting(good, bad)
    found = [*_findings(good, bad), *parameters.differences(good, bad), *settings.differences(good, bad)]
    found += curves.differences(good, bad, parts_at)
    alike_until = curves.alike_until(good, bad)
    found.sort(key=lambda each: (-_likelihood(each, parts_at, alike_until), each.step or 0))
    missing = [
        f"{what} were not compared: {' and '.join(lacking)} did not record them"
        for topic, what in _TOPICS.items()
        if (
            lacking := [
                name for name, side in zip(names, (good, bad), strict=True) if getattr(side.evidence, topic) is None
            ]
        )
    ]
    return RunComparison(names, good.report, bad.report, found, parts_at, missing)


def _likelihood(each: Difference, parts_at: int | None, alike_until: int) -> float:
    """What began after the losses had parted follows from the reason. What left them the very same is not it."""
    if parts_at is not None and (each.step or 0) > 1.25 * parts_at + 20:
        return each.weight / 2
    return (
        each.weight / 2
        if each.step is not None and 2 * each.step + 20 < alike_until and each.topic != "finding"
        else each.weight
    )


def _findings(good: Side, bad: Side) -> list[Difference]:
    """By their codes, since lines move from one day to the next."""
    found = []
    for own, other in ((bad, good), (good, bad)):
        known = {finding.code for finding in other.report.findings if finding.level != "note"}
        for finding in (each for each in own.report.findings if each.level != "note" and each.code not in known):
            text = f"{finding.level}[{finding.code}]: {finding.message}"
            is_symptom = finding.code in SYMPTOMS or (finding.code == "zero-gradient" and not finding.sure)
            weight = 45 if is_symptom else 100 if finding.level == "error" else 90
            new = Difference("finding", f"new {text}", finding.onset, finding.site, weight)
            found.append(new if own is bad else Difference("finding", f"no longer {text}", None, weight=8))
    return found
