"""The report as JSON. docs/reports.md describes the fields; they are a promise to other programs."""

import json
import math
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from gradwhy.evidence import Site
from gradwhy.findings import Finding, Report
from gradwhy.present import paths
from gradwhy.text import cells

SCHEMA = 1


def render(report: Report) -> str:
    return json.dumps(document(report), indent=2) + "\n"


def document(report: Report) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "verdict": report.verdict,
        "steps": report.steps,
        "run": _run(report),
        "loss": _losses(report),
        "experiments": plain(report.experiments),
        "patch": plain(report.patch),
        "unmended": plain(report.unmended),
        "findings": [_finding(finding) for finding in report.findings],
        "ignored": [_finding(finding) for finding in report.ignored],
        "parameters": [{"name": p.name, "status": p.status, "shape": p.shape} for p in report.parameters],
        "complete": report.complete,
        "notes": report.notes,
        "explanation": plain(report.explanation),
        "out_of_memory": plain(report.out_of_memory),
    }


def _run(report: Report) -> dict[str, Any]:
    setup = report.setup
    return {
        "ending": report.run.ending,
        "exception": report.run.exception or None,
        "signal": report.run.signal or None,
        "site": report.run.site and site(report.run.site),
        "script": (setup.script or None) if setup else None,
        "began": setup and datetime.fromtimestamp(setup.began, UTC).isoformat(timespec="seconds"),
        "versions": setup.versions if setup else {},
        "devices": setup.devices if setup else [],
        "ranks": max(report.ranks, 1),
        "optimizers": plain(report.optimizers),
    }


def _losses(report: Report) -> dict[str, Any] | None:
    if not report.losses:
        return None
    curves = plain(report.losses)
    headline = {key: curves[0][key] for key in ("trend", "start", "end", "constant")}
    return {**headline, "curves": curves, "validation": plain(report.validations)}


def plain(value: object) -> Any:
    """Records as they are, with sites as everywhere else, and null for a number that is not finite."""
    if isinstance(value, Site):
        return site(value)
    if isinstance(value, Finding):
        return _finding(value)
    if isinstance(value, Struct):
        return {name: plain(getattr(value, name)) for name in value.__struct_fields__}
    if isinstance(value, list):
        return [plain(item) for item in value]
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
        "onset": finding.onset,
        "ranks": finding.ranks,
        "has_edit": finding.has_edit,
        "notes": [note for note in (finding.label, *finding.notes) if note],
    }


def site(place: Site) -> dict[str, Any]:
    file, cell = cells.split(place.file)
    return {
        "file": paths.short(file),
        "cell": cell,
        "line": place.line,
        "column": place.column,
        "end_column": place.end_column,
        "function": place.function,
        "source": place.source or None,
    }
