"""What `assert_learns` demands of a report."""

from gradwhy.config import Config, matches
from gradwhy.findings import Report
from gradwhy.text import words

SHOWN = 8
NOT_IDLE = ("learning", "redundant", "derived", "not-observed")


def unmet(report: Report, frozen: tuple[str, ...], config: Config) -> list[str]:
    names = [parameter.name for parameter in report.parameters]
    complaints = []
    if not report.complete:
        complaints.append("the run was not fully observed")
    unseen = [p.name for p in report.parameters if p.status == "not-observed"]
    if unseen := [name for name in unseen if not any(matches(name, glob) for glob in config.ignore_parameters)]:
        complaints.append(f"not observed, so not known to learn: {words.first_few(unseen, SHOWN)}")
    elif report.verdict == "no-training-seen":
        complaints.append("no training was seen")
    if report.verdict == "problems":
        complaints.append(next(finding.message for finding in report.findings))
    for glob in frozen:
        if names and not any(matches(name, glob) for name in names):
            complaints.append(f"frozen={glob!r} matches no parameter; {words.nearest(glob, names)}")
    moved = [p.name for p in report.parameters if p.changed and any(matches(p.name, glob) for glob in frozen)]
    if moved:
        complaints.append(f"meant to be frozen, but moved: {words.first_few(moved, SHOWN)}")
    idle = [p for p in report.parameters if p.status not in NOT_IDLE and not p.excused]
    still = [p.name for p in idle if not any(matches(p.name, glob) for glob in config.ignore_parameters)]
    if still and report.verdict == "learning":
        complaints.append(f"did not learn, and not listed in `frozen`: {words.first_few(still, SHOWN)}")
    return complaints
