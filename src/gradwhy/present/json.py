"""The report as JSON. docs/reports.md describes the fields; they are a promise to other programs."""

import json
from typing import Any

from gradwhy.evidence import Site
from gradwhy.findings import Finding, Report
from gradwhy.present import paths

SCHEMA = 1


def render(report: Report) -> str:
    return json.dumps(document(report), indent=2) + "\n"


def document(report: Report) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "verdict": report.verdict,
        "steps": report.steps,
        "findings": [_finding(finding) for finding in report.findings],
        "parameters": [{"name": p.name, "status": p.status, "shape": p.shape} for p in report.parameters],
        "complete": report.complete,
        "notes": report.notes,
    }


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "code": finding.code,
        "level": finding.level,
        "message": finding.message,
        "fix": finding.fix,
        "parameters": finding.parameters,
        "site": _site(finding.site) if finding.site else None,
        "related": [{**_site(mark.site), "label": mark.label} for mark in finding.related],
        "notes": [note for note in (finding.label, *finding.notes) if note],
    }


def _site(site: Site) -> dict[str, Any]:
    return {
        "file": paths.short(site.file),
        "line": site.line,
        "column": site.column,
        "end_column": site.end_column,
        "function": site.function,
    }
