"""The findings as SARIF 2.1.0, from which a code host marks the lines of a pull request."""

import json
import os
import urllib.parse
from importlib.metadata import version
from pathlib import Path
from typing import Any

from gradwhy import catalogue
from gradwhy.evidence import Site
from gradwhy.findings import Finding, Report
from gradwhy.present import phrases
from gradwhy.text import cells

SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
ROOT = "SRCROOT"


def render(report: Report) -> str:
    root = next((each for each in (Path.cwd(), *Path.cwd().parents) if (each / ".git").exists()), Path.cwd())
    findings = [*report.findings, *report.ignored]
    codes = list(dict.fromkeys(finding.code for finding in findings))
    results = [_result(report, finding, codes, root) for finding in findings]
    for result in results[len(report.findings) :]:
        result["suppressions"] = [{"kind": "inSource"}]
    remarks = filter(None, [phrases.crash(report), *dict.fromkeys(report.notes)])
    invocation = {
        "executionSuccessful": report.complete and report.verdict != "no-training-seen",
        "toolExecutionNotifications": [{"level": "note", "message": _message(note)} for note in remarks],
    }
    run = {
        "tool": {"driver": {"name": "gradwhy", "version": version("gradwhy"), "rules": list(map(_rule, codes))}},
        "invocations": [invocation],
        "columnKind": "unicodeCodePoints",
        "results": results,
    }
    return json.dumps({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _message(text: str) -> dict[str, str]:
    """Brackets would make a link, and braces a placeholder."""
    return {"text": text.translate({ord("["): "\\[", ord("]"): "\\]", ord("{"): "{{", ord("}"): "}}"})}


def _rule(code: str) -> dict[str, Any]:
    return {
        "id": code,
        "shortDescription": {"text": " ".join(catalogue.summary(code).split())},
        "help": {"text": catalogue.as_text(code), "markdown": catalogue.page(code)},
    }


def _result(report: Report, finding: Finding, codes: list[str], root: Path) -> dict[str, Any]:
    """A host shows no result without a place, so the script stands in for a line that is not known."""
    site = finding.site or (Site(report.setup.script, 1) if report.setup and report.setup.script else None)
    cell = cells.split(site.file)[1] if site else None
    place = f"In cell {cell}, line {site.line}: " if site and cell else ""
    related = [
        {"id": number, **_location(mark.site, root), "message": _message(mark.label)}
        for number, mark in enumerate(finding.related, 1)
    ]
    return {
        "ruleId": finding.code,
        "ruleIndex": codes.index(finding.code),
        "level": finding.level,
        "message": _message(f"{place}{finding.message}. Fix: {finding.fix}"),
        "locations": [_location(site, root)] if site else [],
        "relatedLocations": related,
        "properties": {"parameters": finding.parameters, "onset": finding.onset},
    }


def _location(site: Site, root: Path) -> dict[str, Any]:
    file, cell = cells.split(site.file)
    path = Path(os.path.abspath(file))
    artifact = {"uri": path.as_uri()}
    if path.is_relative_to(root):
        artifact = {"uri": urllib.parse.quote(os.fsencode(path.relative_to(root).as_posix())), "uriBaseId": ROOT}
    region: dict[str, Any] = {"startLine": 1 if cell else max(site.line, 1)}
    if site.source and not cell:
        region |= {"startColumn": site.column + 1, "endColumn": max(site.end_column, site.column) + 1}
    return {"physicalLocation": {"artifactLocation": artifact, "region": region}}
