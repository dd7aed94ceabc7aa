"""What is shown while a run goes on: each alarm that has lasted, and a page that is kept up to date."""

import time
from pathlib import Path

from gradwhy import outputs
from gradwhy.commands.documents import STDOUT
from gradwhy.findings import Finding, Report
from gradwhy.runs.reading import Recording

SURE_AFTER = 10  # steps, for an error that nothing later can excuse
LASTING = 50  # steps, for any other alarm: a rate finder or a warm-up may yet end it
FIRST_PAGE_S = 3.0
PAGE_SHARE = 0.02  # of the time; drawing a page takes a core from the training

Key = tuple[str, str, int]


def key(finding: Finding) -> Key:
    return (finding.code, finding.site.file, finding.site.line) if finding.site else (finding.code, "", 0)


class Alarms:
    def __init__(self) -> None:
        self._seen_since: dict[Key, int] = {}

    def lasting(self, report: Report) -> list[Finding]:
        """Each call is given the latest report."""
        now = max(report.steps, report.backwards)  # steps stand still if that is the fault
        alarms = [finding for finding in report.findings if finding.level != "note"]
        self._seen_since = {key(finding): self._seen_since.get(key(finding), now) for finding in alarms}
        return [
            finding
            for finding in alarms
            if now - self._seen_since[key(finding)] >= LASTING
            or (finding.level == "error" and finding.sure and (report.steps or now) - finding.since >= SURE_AFTER)
        ]


class Page:
    def __init__(self, target: str | None, delay: float = FIRST_PAGE_S) -> None:
        self._path = None if target is None or target == STDOUT else Path(target)
        self._due = time.monotonic() + delay

    def refresh(self, report: Report, recording: Recording) -> None:
        if self._path is not None and (began := time.monotonic()) >= self._due:
            from gradwhy.present import html

            self._due = began + FIRST_PAGE_S
            html_text, cost = html.page(report, recording.history()), time.monotonic() - began
            outputs.refresh(self._path, html_text)
            self._due = began + min(max(FIRST_PAGE_S, cost / PAGE_SHARE), 30.0)
