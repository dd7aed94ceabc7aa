"""What a run came to, and whether that is the right answer. Nothing here imports a framework."""

import tomllib
from dataclasses import dataclass

from gradwhy.config import Config
from gradwhy.diagnose import diagnose
from gradwhy.evidence import Evidence
from gradwhy.findings import Report
from gradwhy.observe.recording.trimming import trimmed


@dataclass
class Outcome:
    stdout: str
    error: str | None
    evidence: Evidence | list[Evidence] | None  # a list for the ranks of a job
    report: Report | None

    @property
    def processes(self):
        return self.evidence if isinstance(self.evidence, list) else [self.evidence]

    @property
    def alarms(self):
        return [finding for finding in self.report.findings if finding.level != "note"]

    @property
    def statuses(self):
        return {parameter.name: parameter.status for parameter in self.report.parameters}


def check_answer(case, outcome):
    expected = answer(case)
    if outcome.report.experiments is None:  # a check is not saved
        saved = diagnose([trimmed(evidence) for evidence in outcome.processes], Config())
        assert saved.findings == outcome.report.findings, "a saved run lacks a source line that a finding quotes"
    if expected.get("healthy"):
        check_healthy(outcome, expected.get("idle", ()))
    else:
        check_faulty(outcome, expected["codes"], expected["at"], expected.get("stuck", ()), expected.get("idle", ()))


def answer(case):
    return tomllib.loads((case / "case.toml").read_text())


def describe(findings):
    return [f"{f.level} {f.code} at {f.site and f.site.source.strip()!r}: {f.message}" for f in findings]


def check_healthy(outcome, idle=()):
    assert outcome.report.complete, outcome.report.notes
    assert outcome.error is None, outcome.error
    alarms = _not_idle(outcome.alarms, idle)
    assert not alarms, describe(alarms)
    assert outcome.alarms or outcome.report.verdict == "learning", outcome.report.notes


def _not_idle(alarms, idle):
    def is_idle(finding):
        return finding.level == "warning" and all(name.endswith(tuple(idle)) for name in finding.parameters or [""])

    return [finding for finding in alarms if not is_idle(finding)]


def check_faulty(outcome, codes, at, stuck=(), idle=()):
    """The right cause at the right line, and no second finding."""
    assert outcome.report.complete, outcome.report.notes
    alarms = _not_idle(outcome.alarms, idle)
    assert len(alarms) == 1, describe(outcome.report.findings)
    (finding,) = alarms
    assert finding.code in codes, describe([finding])
    assert finding.site and any(snippet in finding.site.source for snippet in at), describe([finding])
    not_learning = [name for name, status in outcome.statuses.items() if status != "learning"]
    missed = [end for end in stuck if not any(name.endswith(end) for name in not_learning)]
    assert not missed, f"not listed as stuck: {missed}"
