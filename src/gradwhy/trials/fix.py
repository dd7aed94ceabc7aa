"""One whole `gradwhy fix`: a check, and then a trial for each edit that the search asks for."""

from typing import NamedTuple

from msgspec.structs import replace

from gradwhy.diagnose import mending
from gradwhy.diagnose.proof import Outcome
from gradwhy.editing import patch
from gradwhy.editing.project import Project
from gradwhy.findings import Patch, Report
from gradwhy.runs.reading import Recording
from gradwhy.trials.check import FIRST_RUN_SHARE, Check, Limits

LONGER_S = 10.0  # for which a script whose first steps are healthy runs on, in case its fault comes late
MOST_STEPS = 100_000


class Result(NamedTuple):
    report: Report  # of the script as it is
    first: Recording
    project: Project
    last: Report  # with the patch, if there is one
    is_done: bool  # there was time to try everything


class Fix:
    """`may_run_on` is false if the user has chosen the number of steps."""

    def __init__(self, check: Check, limits: Limits, arguments: list[str], may_run_on: bool) -> None:
        self._check, self._limits, self._arguments, self._may_run_on = check, limits, arguments, may_run_on

    def mend(self) -> Result:
        self._first, report, _ = self._check.first_run()
        outcome = Outcome(self._first.evidence, report)
        if self._may_run_on and not outcome.alarms and report.steps >= self._limits.steps:
            seconds = min(LONGER_S, FIRST_RUN_SHARE * self._limits.seconds)
            longer = self._check.plain_run("a longer run", {}, MOST_STEPS, seconds).collect()
            if (late := Outcome(longer.evidence, longer.report())).alarms and not self._check.halt:
                self._first, outcome = longer, late
        found = mending.Search(self, self._arguments).run(Project(), outcome)
        report, is_done = replace(found.first.report, unmended=found.unmended), found.last.is_checked
        if found.mended:
            report.patch = Patch(patch.diff(found.project, masked=True).decode(), found.mended, found.last.report.steps)
        if self._check.halt and not (is_done and report.experiments):
            report.notes.append(f"{self._check.halt}, so this is what is known so far")
        return Result(report, self._first, found.project, found.last.report, is_done)

    def run(self, project: Project, what: str, before: Outcome) -> Outcome | None:
        """For as long as the run that it is compared with, unless that ended by itself."""
        if self._check.halt:
            return None
        steps, seconds = before.report.steps, self._limits.seconds
        if before.report.run.ending != "stopped" or not steps:
            steps, seconds = (
                max(self._limits.steps, 2 * steps if steps >= self._limits.steps else 0),
                FIRST_RUN_SHARE * seconds,
            )
        recording = self._check.plain_run(f"trying to {what}", project.sources, steps, seconds).collect()
        return None if self._check.halt else Outcome(recording.evidence, recording.report())

    def check(self, project: Project, outcome: Outcome) -> Outcome | None:
        if outcome.report.steps > self._limits.steps:  # every experiment would take as long
            return Outcome(outcome.processes, outcome.report, is_checked=True)
        report = self._check.conclude(outcome.processes, outcome.report, self._first.config, project.sources)
        is_cut_off = self._check.halt and report.verdict == outcome.report.verdict
        return None if is_cut_off else Outcome(outcome.processes, report, is_checked=True)
