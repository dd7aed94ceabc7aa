"""The report as JSON. docs/reports.md describes the fields; they are a promise to other programs."""

import json
import math
from typing import Any

from msgspec import Struct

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
        "explanation": report.explanation and _plain(report.explanation),
        "out_of_memory": _plain(report.out_of_memory),
    }


def _plain(value: object) -> Any:
    """Records as they are, with sites as everywhere else, and null for a number that is not finite."""
    if isinstance(value, Site):
        return site(value)
    if isinstance(value, Struct):
        return {name: _plain(getattr(value, name)) for name in value.__struct_fields__}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "code": finding.code,
        "level": finding.level,
        "message": finding.message,
        "fix": finding.fix,
        "parameters": finding.parameters,
        "site": site(finding.site) if finding.site else None,
        "related": [{**site(mark.site), "label": mark.label} for mark in finding.related],
        "ranks": finding.ranks,
        "notes": [note for note in (finding.label, *finding.notes) if note],
    }


def site(place: Site) -> dict[str, Any]:
    return {
        "file": paths.short(place.file),
        "line": place.line,
        "column": place.column,
        "end_column": place.end_column,
        "function": place.function,
    }
