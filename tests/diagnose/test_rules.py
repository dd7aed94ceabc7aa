"""Every rule, from stored evidence and without a framework. `python3 tasks.py snapshots` accepts a changed report."""

import re
from pathlib import Path

import pytest
from answers import check_answer
from command import python
from msgspec import json, msgpack
from paths import ROOT, cases
from snapshots import SNAPSHOTS, as_text, stored, stored_bytes

from gradwhy import catalogue, diagnose


@pytest.mark.parametrize("path", SNAPSHOTS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_report_is_the_one_in_the_snapshot(path):
    assert as_text(SNAPSHOTS[path]()) == path.read_text(encoding="utf-8")


@pytest.mark.parametrize("case", cases(), ids=lambda case: case.name)
def test_stored_evidence_gives_the_answer(case):
    check_answer(case, stored(case))


def test_stored_evidence_has_no_field_that_is_gone():
    """Decoding skips a field that it does not know, so a rule would quietly see a default in its place."""
    stale = [case.name for case in cases() if msgpack.encode(stored(case).processes) != stored_bytes(case)]
    assert not stale, "run `python3 tasks.py evidence`"


def test_stored_evidence_names_no_absolute_path():
    texts = {case.name: json.encode(stored(case).processes).decode() for case in cases()}
    assert all('"file":"train.py"' in text for text in texts.values())
    assert not [name for name, text in texts.items() if re.search(r"""["' `(]/[\w.-]+/""", text)]


@pytest.fixture(scope="module")
def reports():
    return {path: report() for path, report in SNAPSHOTS.items()}


def test_every_code_is_in_a_snapshot(reports):
    assert {finding.code for report in reports.values() for finding in report.findings} == set(catalogue.CODES)


@pytest.mark.parametrize("place", range(len(diagnose.RULES)))
def test_no_rule_can_be_taken_out_without_changing_a_snapshot(place, reports, monkeypatch):
    rules = diagnose.RULES
    monkeypatch.setattr(diagnose, "RULES", rules[:place] + rules[place + 1 :])
    changed = (SNAPSHOTS[path]() != report for path, report in reports.items() if report.findings)
    assert any(changed), f"add a case in which this fires: {rules[place]}"


def test_no_framework_is_imported():
    source = """
import sys, test_rules
for report in test_rules.SNAPSHOTS.values():
    test_rules.as_text(report())
print(sorted({"gradwhy.diagnose", "mxnet", "torch"} & sys.modules.keys()))
"""
    result = python(Path(__file__).parent, "-c", source, env={"PYTHONPATH": str(ROOT / "tests" / "support")})
    assert result.stdout == "['gradwhy.diagnose']\n", result.stderr
