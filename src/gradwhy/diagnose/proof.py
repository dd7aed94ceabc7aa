"""Whether the run of an edited script proves the edit."""

import math
import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property

from gradwhy.diagnose import progress
from gradwhy.diagnose.experiments.study import leader
from gradwhy.diagnose.progress import Progress
from gradwhy.evidence import Evidence
from gradwhy.evidence.losses import Curve
from gradwhy.findings import Finding, Report
from gradwhy.text.words import count, figure

SLACK = 0.05  # of a loss's fall; two runs that end closer are level
SAME_START = 1e-3
SAME_CONSTANT = 0.15
_FLATTERED = {
    "freeze-ineffective": "more weights trained before",
    "clipping-ineffective": "clipping is there to hold the steps back",
    "training-in-eval-mode": "with dropout off, the loss looked lower than it was",
    "repeated-data": "on data that repeats, the loss looked lower than it was",
    "target-leak": "with the answers in sight, the loss looked lower than it was",
}
_LONGER_STEPS = ("grad-accumulating", "optimizer-recreated")
_FINE = ("learning", "redundant")


class Outcome:
    """Of one run. `is_checked` says that the experiments have been run on it too."""

    def __init__(self, processes: list[Evidence], report: Report, is_checked: bool = False) -> None:
        self.processes, self.report, self.is_checked = processes, report, is_checked
        self.alarms = [finding for finding in report.findings if finding.level != "note"]

    def evidence_of(self, finding: Finding) -> Evidence:
        return leader([each for each in self.processes if each.rank in finding.ranks] or self.processes)

    @cached_property
    def statuses(self) -> dict[str, str]:
        return {_plain(each.name): each.status for each in self.report.parameters}


def _plain(name: str) -> str:
    """A layer keeps its name when its plain list becomes a `ModuleList`."""
    return re.sub(r"""\[['"]?(.*?)['"]?\]""", r".\1", name)


def key(finding: Finding) -> tuple[str, ...]:
    """The same when an edit has moved its line."""
    site = finding.site
    return (finding.code, site.file, site.function, site.text or site.source.strip()) if site else (finding.code,)


def is_gone(finding: Finding, before: Outcome, after: Outcome) -> bool:
    return list(map(key, after.alarms)).count(key(finding)) < list(map(key, before.alarms)).count(key(finding))


def new_alarms(before: Outcome, after: Outcome) -> list[Finding]:
    new = Counter(map(key, after.alarms)) - Counter(map(key, before.alarms))
    return [finding for finding in after.alarms if new[key(finding)]]


def newly_learning(before: Outcome, after: Outcome) -> list[str]:
    learning = (each.name for each in after.report.parameters if each.status == "learning")
    return [name for name in learning if before.statuses.get(_plain(name)) != "learning"]


def objection(findings: list[Finding], before: Outcome, after: Outcome) -> str:
    """Empty if there is none. The first finding is the one to mend, and the rest came to light on the way."""
    finding, old, new = findings[0], before.report, after.report
    if not is_gone(finding, before, after):
        return _crash(before, after) or "the finding is still there"
    if alarms := new_alarms(before, after):
        place = f" on line {alarms[0].site.line}" if alarms[0].site else ""
        return f"then there is {alarms[0].code}{place}"
    if crash := _crash(before, after):
        return crash
    if len(new.ignored) > len(old.ignored) or not new.complete:
        return "the run was not seen whole" if not new.complete else "it would hide a finding"
    if new.steps < old.steps and new.backwards < old.backwards:  # a doubled step counts twice
        return f"the run ends after {count(new.steps, 'step')}, and not {old.steps:,}"
    return _about_parameters(findings, before, after) or _about_loss(findings, before, after)


def _crash(before: Outcome, after: Outcome) -> str:
    """One that the script also had before, once it had trained as far, is no fault of the edit's."""
    old, new = before.report.run, after.report.run
    if new.ending not in ("raised", "killed"):
        return ""
    is_old = (old.exception, old.signal, old.site and old.site.source) == (
        new.exception,
        new.signal,
        new.site and new.site.source,
    )
    if is_old and after.report.steps >= before.report.steps > 0 and not leader(after.processes).graphless:
        return ""
    return f"the script ends with {new.exception or new.signal}" + (f" on line {new.site.line}" if new.site else "")


def _about_parameters(findings: list[Finding], before: Outcome, after: Outcome) -> str:
    finding, now = findings[0], after.statuses
    to_freeze = {_plain(name) for each in findings if each.code == "freeze-ineffective" for name in each.parameters}
    if "learning" not in now.values() and not after.alarms:
        return "nothing was seen to learn"
    learned = {name for name, status in before.statuses.items() if status == "learning"} - to_freeze
    stuck = set(map(_plain, finding.parameters)) if finding.stuck else set()
    # An edit may rename a weight, or train a network in place of its copy.
    others = set(map(_plain, newly_learning(before, after))) - stuck
    others |= {name for name, status in now.items() if status == "redundant" and name not in before.statuses}
    short = [name for name in sorted(learned | stuck) if now.get(name) not in _FINE]
    replaced = [name for name in short if name not in now or (finding.twins and name in stuck)]
    known = {_plain(name) for alarm in after.alarms if alarm.stuck for name in alarm.parameters}
    short = [
        name for name in short if name not in known - learned and (name not in replaced or len(others) < len(replaced))
    ]
    return f"`{short[0]}` {'no longer learns' if short[0] in learned else 'still does not learn'}" if short else ""


def curves(finding: Finding, before: Outcome, after: Outcome) -> tuple[Progress | None, Progress | None]:
    """Of the line that should train the finding's parameters, or else of the one that trained longest."""
    evidence = leader(before.processes)
    own = {each.id for each in before.report.parameters if each.name in finding.parameters}
    old = _longest(
        evidence,
        lambda curve: any(evidence.parameters[n].backward == curve.site for n in own & evidence.parameters.keys()),
    )
    line = old and old.curve.site and old.curve.site.source.strip()
    return old, _longest(leader(after.processes), lambda curve: bool(curve.site and curve.site.source.strip() == line))


def _longest(evidence: Evidence, is_preferred: Callable[[Curve], bool]) -> Progress | None:
    found = [each for each in progress.of(evidence) if each.points]
    return max(reversed(found), key=lambda each: (is_preferred(each.curve), each.curve.steps), default=None)


def why_not_compared(findings: list[Finding], before: Outcome, after: Outcome) -> str:
    old, new = curves(findings[0], before, after)
    if old is None or new is None or old.curve.steps < 2 or not old.is_finite:
        return "there was no loss curve before" if old is None or old.curve.steps < 2 else "it was not finite before"
    if old.says_nothing or new.says_nothing:
        return "in this kind of training, a lower loss need not be better"
    if reason := next((_FLATTERED[each.code] for each in findings if each.code in _FLATTERED), ""):
        return reason
    if old.end < new.end < (old.start + old.end) / 2 and any(each.code in _LONGER_STEPS for each in findings):
        return "the fault made the steps longer, which helps for a while"
    if findings[0].code == "aliased-snapshot" and old.end != new.end:
        return "the edit changes what it measures"  # a distance to the false copy was always 0
    is_known = bool(old.constant and new.constant) and old.end >= 0
    if is_known and math.isclose(old.constant or 0, new.constant or 0, rel_tol=SAME_CONSTANT):
        return ""
    return "" if math.isclose(old.start, new.start, rel_tol=SAME_START) else "the edit changes what it measures"


def _terms(curve: Progress) -> int:
    return len({criterion.site for criterion in curve.criteria})


def _about_loss(findings: list[Finding], before: Outcome, after: Outcome) -> str:
    old, new = curves(findings[0], before, after)
    if new is None:
        return "there is no loss curve any more" if old else ""
    if not new.is_finite:
        return "the loss is not finite"
    if old and 0 < _terms(new) < _terms(old) and not new.objective.other_terms:
        return "the loss has lost a term"
    late, sign = new.stretch(0.8, 1), -1 if new.climbs else 1
    if old and not why_not_compared(findings, before, after):
        earlier = old.stretch(0.8, 1)
        margin = max(SLACK * abs(old.start - old.end), 3 * math.hypot(progress.noise(earlier), progress.noise(late)))
        if sign * (progress.mean(late) - progress.mean(earlier)) > margin:
            return f"the loss ends at {figure(new.end * new.scale)}, and without it at {figure(old.end * old.scale)}"
    elif not new.says_nothing:
        early = new.stretch(0, 0.2)
        margin = max(SLACK * abs(progress.mean(early)), 3 * math.hypot(progress.noise(early), progress.noise(late)))
        if sign * (progress.mean(late) - max(progress.mean(early), new.start)) > margin:
            return f"the loss rises, from {figure(new.start * new.scale)} to {figure(new.end * new.scale)}"
    return ""
