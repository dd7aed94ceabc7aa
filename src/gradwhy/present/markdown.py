"""The report as Markdown, for a job's summary, a forum or a coding assistant. The user's text stays text."""

import re

from gradwhy.evidence import Site
from gradwhy.findings import Finding, Report
from gradwhy.present import about, paths, phrases
from gradwhy.present.text import plain
from gradwhy.text.fold import fold

MARK = "<!-- gradwhy -->"
_SPECIAL = re.compile(r"[\\`*_\[\]<&|~$#@]|(?<=\w):(?=//)|(?<=www)\.")  # the last two would make a link


def render(report: Report) -> str:
    blocks, outcome = [MARK, f"## gradwhy: {phrases.verdict(report)}"], phrases.outcome(report)
    blocks += [_prose(f"{outcome[:1].upper()}{outcome[1:]}.")] * bool(report.parameters)
    blocks += [_items([*about.lines(report), *(("Note", note) for note in report.notes)])]
    for finding in report.findings:
        blocks += _finding(report, finding)
    if report.ignored:
        blocks += ["### Ignored", _items([(each.code, each.message) for each in report.ignored])]
    if report.experiments:
        rows = [(phrases.OUTCOMES[each.outcome][0], f"{each.name}: {each.detail}") for each in report.experiments]
        blocks += [f"### {phrases.experiments(report).capitalize()}", _items(rows)]
    if report.patch or report.unmended:
        blocks += [f"### {_prose(phrases.patch(report).capitalize())}"]
        blocks += [_fenced(report.patch.diff.splitlines(), "diff")] if report.patch else []
        for _, head, text, rows in phrases.proofs(report):
            blocks += [f"**{_prose(head)}**: {_prose(text)}", _items(rows)]
    return "\n\n".join(blocks) + "\n"


def _finding(report: Report, finding: Finding) -> list[str]:
    blocks = [f"### {finding.level}\\[{finding.code}\\]: {_prose(finding.message)}"]
    for site, label in [(finding.site, finding.label), *((mark.site, mark.label) for mark in finding.related)]:
        blocks += _place(site, label) if site else []
    rows = []
    if finding.parameters:
        names = fold(finding.parameters, [parameter.name for parameter in report.parameters])
        rows.append(("Stuck" if finding.stuck else "Affects", names + phrases.duration(report, finding)))
    rows += [("First step", f"{finding.onset:,}")] if finding.onset else []
    rows += [*(("Note", note) for note in finding.notes), ("Fix", finding.fix)]
    rows += [("Next", phrases.offer(report, finding))] * finding.has_edit
    return [*blocks, _items([*rows, ("More", f"`gradwhy rule {finding.code}`")])]


def _place(site: Site, label: str) -> list[str]:
    function = f" in {_code(site.function)}" if site.function not in ("", "<module>") else ""
    place = f"At {_code(paths.line(site))}{function}" + (f": {_prose(label)}" if label else "")
    return [place, *[_fenced([site.source.strip()], "python")] * bool(site.source.strip())]


def _items(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"- **{name}:** {_prose(text)}" for name, text in rows)


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    ticks, space = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{space}{plain(text)}{space}{ticks}"


def _fenced(lines: list[str], language: str) -> str:
    text = "\n".join("\t".join(map(plain, line.split("\t"))) for line in lines)
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"


def _prose(text: str) -> str:
    """Messages put code in backticks."""
    parts = plain(text).split("`")
    parts = parts if len(parts) % 2 and all(parts[1:-1]) else [plain(text)]
    return "".join(f"`{part}`" if index % 2 else _SPECIAL.sub(r"\\\g<0>", part) for index, part in enumerate(parts))
