"""The report as a compiler would print it, in 80 columns."""

import itertools
import os
from collections import Counter
from functools import partial
from typing import TextIO

from gradwhy.evidence import Site
from gradwhy.findings import Experiment, Finding, Report
from gradwhy.present import explanation, paths, phrases
from gradwhy.present.text import WIDTH, columns, paint, plain, wrap
from gradwhy.text.fold import fold

MAX_FINDINGS = 5


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def render(report: Report, *, colour: bool = False) -> str:
    return render_findings(report, colour=colour) + render_proof(report, colour=colour)


def render_findings(report: Report, *, colour: bool = False) -> str:
    page = _Page(colour, report)
    alarms = [finding for finding in report.findings if finding.level != "note"]
    if report.explanation is not None and (lines := explanation.lines(report.explanation)):
        page.lines += [f"explaining step {report.explanation.step + 1:,}", "", *lines, ""]
    for finding in alarms[:MAX_FINDINGS]:
        page.finding(finding)
    for finding in alarms[MAX_FINDINGS:]:
        page.brief(finding)
    for finding in report.findings:
        if finding.level == "note" and finding.code != "frozen":
            page.brief(finding)
    if report.out_of_memory:
        page.lines += [*explanation.draw(explanation.exhausted(report.out_of_memory)), ""]
    if report.experiments:
        page.experiments(report.experiments)
    return page.text()


def render_proof(report: Report, *, colour: bool = False) -> str:
    """What follows the diff of `gradwhy fix`, and the last line of any report."""
    page = _Page(colour, report)
    for tone, head, text, remarks in phrases.proofs(report):
        page.entry(head, tone, text, remarks)
    if report.patch or report.unmended:
        page.paragraph("gradwhy", "bold", f": {phrases.patch(report)}")
        page.notes()
    else:
        page.summary()
    return page.text()


def render_early(report: Report, finding: Finding, *, colour: bool = False) -> str:
    page = _Page(colour, report)
    page.paragraph("gradwhy", "bold", f": at step {report.steps:,}, while training goes on:")
    page.finding(finding)
    return page.text()


def _excerpt(site: Site, room: int) -> tuple[str, int, int]:
    """The line, cut to fit around its span, and the span's offset and width on the screen."""
    source = site.source.rstrip()
    before, span, after = map(
        plain, (source[: site.column], source[site.column : site.end_column], source[site.end_column :])
    )
    if columns(before + span + after) > room:
        before = before.lstrip()
    if columns(before + span) > room - 3 and len(before) > 20:
        while columns(before) > max(room - 6 - columns(span), 12):
            before = before[1:]
        before = "..." + before
    line = before + span + after
    if columns(line) > room:
        while columns(line) > room - 3:
            line = line[:-1]
        line += "..."
    offset = columns(before)
    return line, offset, max(min(columns(span), room - offset), 1)


class _Page:
    def __init__(self, colour: bool, report: Report) -> None:
        self._paint = partial(paint, colour=colour)
        self._report = report
        self.lines: list[str] = []

    def text(self) -> str:
        return "".join(f"{line}\n" for line in self.lines)

    def paragraph(self, head: str, style: str, text: str) -> None:
        first, *rest = wrap(head + text, "", "  ")
        self.lines += [self._paint(head, style) + first[len(head) :], *rest]

    def entry(self, head: str, style: str, text: str, remarks: list[tuple[str, str]]) -> None:
        self.paragraph(head, style, f": {text}")
        for kind, remark in remarks:
            self._remark(kind, remark, 1)
        self.lines.append("")

    def brief(self, finding: Finding) -> None:
        place = f" ({paths.line(finding.site)})" if finding.site else ""
        self.paragraph(f"{finding.level}[{finding.code}]", finding.level, f": {finding.message}{place}")

    def finding(self, finding: Finding) -> None:
        self.paragraph(f"{finding.level}[{finding.code}]", finding.level, f": {finding.message}")
        sites = [site for site in finding.sites if site]
        margin = max((len(str(site.line)) for site in sites), default=1)
        file = None
        if finding.site is not None:
            file = finding.site.file
            self._place("-->", finding.site, margin)
            self._source(finding.site, finding.label, "^", finding.level, margin)
        for mark in finding.related:
            if mark.site.file != file:
                file = mark.site.file
                self._place(":::", mark.site, margin)
            self._source(mark.site, mark.label, "-", "gutter", margin)
        self._gutter(margin)
        if finding.parameters:
            names = fold(finding.parameters, [parameter.name for parameter in self._report.parameters])
            self._remark(
                "stuck" if finding.stuck else "affects", names + phrases.duration(self._report, finding), margin
            )
        for note in finding.notes:
            self._remark("note", note, margin)
        self._remark("help", finding.fix, margin)
        if finding.has_edit:
            self._remark("next", phrases.offer(self._report, finding), margin)
        self._remark("more", f"gradwhy rule {finding.code}", margin)
        self.lines.append("")

    def _place(self, arrow: str, site: Site, margin: int) -> None:
        function = f" in {site.function}" if site.function not in ("", "<module>") else ""
        place = plain(f"{paths.line(site)}:{site.column + 1}")
        function = plain(function) if margin + 4 + len(place + function) <= WIDTH else ""
        self.lines.append(f"{' ' * margin}{self._paint(arrow, 'gutter')} {place}{function}")
        self._gutter(margin)

    def _gutter(self, margin: int, text: str = "", number: str = "") -> None:
        self.lines.append(f"{self._paint(f'{number:>{margin}} |', 'gutter')} {text}".rstrip())

    def _source(self, site: Site, label: str, mark: str, style: str, margin: int) -> None:
        room = WIDTH - margin - 3
        line, offset, width = _excerpt(site, room)
        self._gutter(margin, line, str(site.line))
        label, underline = plain(label), mark * width if line else ""
        if offset + width + 1 + columns(label) <= room:
            self._gutter(margin, " " * offset + self._paint(f"{underline} {label}".strip(), style))
            return
        self._gutter(margin, " " * offset + self._paint(underline, style))
        indent = " " * (margin + 3 + max(min(offset, room - columns(label)), 0))
        for part in wrap(label, indent, indent):
            self._gutter(margin, indent[margin + 3 :] + self._paint(part.strip(), style))

    def _remark(self, kind: str, text: str, margin: int) -> None:
        head = f"{' ' * margin} = {kind}: "
        first, *rest = wrap(text, head, " " * len(head))
        painted = f"{' ' * margin} {self._paint('=', 'gutter')} {self._paint(f'{kind}:', 'bold')} "
        self.lines += [painted + first[len(head) :], *rest]

    def experiments(self, experiments: list[Experiment]) -> None:
        self.lines += [""] * bool(self.lines and self.lines[-1])
        self.lines += wrap(phrases.experiments(self._report) + ":", "", "  ")
        for (kind, detail), alike in itertools.groupby(experiments, lambda each: (each.outcome, each.detail)):
            outcome, style = phrases.OUTCOMES[kind]
            head = f"  {outcome:<11}"
            first, *rest = wrap(f"{', '.join(each.name for each in alike)}: {detail}", head, " " * len(head))
            self.lines += [head.replace(outcome, self._paint(outcome, style)) + first[len(head) :], *rest]
        self.lines.append("")

    def summary(self) -> None:
        report = self._report
        statuses = Counter(parameter.status for parameter in report.parameters)
        others = ", ".join(f"{count} {status}" for status, count in statuses.items() if status not in phrases.TALLIED)
        others += f"{'; ' if others else ''}{len(report.ignored)} ignored" if report.ignored else ""
        tally, crash = phrases.outcome(report), phrases.crash(report)
        if report.verdict == "problems":
            self.paragraph(f"gradwhy: {phrases.verdict(report)}", report.findings[0].level, f"; {tally}")
        elif report.verdict == "learning":
            tone = "warning" if crash else "good"
            self.paragraph("gradwhy: learning", tone, f"; {tally}" + (f" ({others})" if others else ""))
        else:
            self.paragraph("gradwhy: no-training-seen", "warning", "")
        self.notes(crash)

    def notes(self, first: str | None = None) -> None:
        for note in filter(None, [first, *self._report.notes]):
            self.lines += wrap(note, "  - ", "    ", whole_words=True)  # a path can then be copied
