"""A bug in one part of the diagnosis costs only that part, and never reads as a healthy run."""

import argparse

import pytest
from paths import CASES
from snapshots import outcome_of, stored, stored_study

from gradwhy import diagnose, errors
from gradwhy.commands import documents
from gradwhy.config import Config
from gradwhy.diagnose import Rule, expectations, experiments, mending, onsets, progress, status
from gradwhy.diagnose.rules import graph, ranks
from gradwhy.present import html, json, terminal

HEALTHY, FAULTY = CASES / "torch" / "ok-warmup-decay", CASES / "torch" / "damping-through-math-exp"
INCOMPLETE = "the diagnosis is incomplete and may miss a fault, because gradwhy itself failed: KeyError in "


@pytest.fixture
def as_shipped(monkeypatch, bugs_are_raised):
    monkeypatch.setattr(errors, "UNFORESEEN", (Exception,))


def broken(*_):
    raise KeyError("a secret")


def put_first(monkeypatch, function):
    monkeypatch.setattr(diagnose, "RULES", (Rule(function), *diagnose.RULES))


def assert_admitted(report, part):
    (note,) = (note for note in report.notes if note.startswith(INCOMPLETE))
    assert note.startswith(f"{INCOMPLETE}{part} (test_failing_rules.py:") and "secret" not in note
    assert note in " ".join(terminal.render(report).split()) and INCOMPLETE in html.page(report, None)
    assert json.document(report)["complete"] is False
    assert report.verdict != "learning" and expectations.unmet(report, (), Config())
    assert all(documents.has_failed(argparse.Namespace(fail_on=each), report) for each in (None, "error", "warning"))


def test_in_these_tests_a_bug_is_raised(monkeypatch):
    put_first(monkeypatch, broken)
    with pytest.raises(KeyError):
        stored(HEALTHY)


@pytest.mark.parametrize("case", [HEALTHY, FAULTY])
def test_the_other_rules_are_still_reported(as_shipped, monkeypatch, case):
    before = stored(case).report
    put_first(monkeypatch, broken)
    outcome = stored(case)
    assert_admitted(outcome.report, "the rule `broken`")
    assert (outcome.report.findings, outcome.report.parameters) == (before.findings, before.parameters)
    assert len(outcome.report.notes) == len(before.notes) + 1
    assert not any(evidence.failures for evidence in outcome.processes)


def test_what_a_rule_had_found_before_it_failed_is_kept(as_shipped, monkeypatch):
    def halfway(context):
        yield from graph.blocked(context)
        broken()

    before = stored(FAULTY).report
    put_first(monkeypatch, halfway)
    report = stored(FAULTY).report
    assert (report.verdict, report.findings) == ("problems", before.findings)


def test_a_later_rule_does_not_deny_the_cause_that_was_missed(as_shipped, monkeypatch):
    monkeypatch.setattr(graph, "by_blocker", broken)
    findings = stored(FAULTY).report.findings
    assert findings and all(finding.message.endswith("the cause was not seen") for finding in findings)


@pytest.mark.parametrize(
    ("module", "name", "part"),
    [
        (onsets, "of", "the onset of a finding"),
        (status, "of", "the status of a parameter"),
        (ranks, "replicas_diverged", "the rule `replicas_diverged`"),
        (progress, "losses", "the summary of the losses"),
    ],
)
def test_a_later_stage(as_shipped, monkeypatch, module, name, part):
    monkeypatch.setattr(module, name, broken)
    report = stored(FAULTY).report
    report.notes = [note for note in report.notes if part in note]  # rules call some of these too
    assert_admitted(report, part)
    assert [finding.code for finding in report.findings] == ["graph-cut"]


@pytest.mark.parametrize(
    ("case", "codes"), [("ok-rate-a-third-of-the-best", []), ("sgd-at-adam-rate", ["rate-too-low"])]
)
def test_the_other_experiments_are_still_reported(as_shipped, monkeypatch, case, codes):
    monkeypatch.setitem(experiments.EXPERIMENTS, "input", broken)
    report = outcome_of(stored_study(CASES / "experiments" / case)).report
    assert_admitted(report, "the experiment `input`")
    assert [finding.code for finding in report.findings] == codes
    assert (report.experiments[0].outcome, report.experiments[0].detail) == ("not-tried", "gradwhy itself failed")


def test_no_experiment_follows_a_failed_rule(as_shipped, monkeypatch):
    put_first(monkeypatch, broken)
    report = outcome_of(stored_study(CASES / "experiments" / "ok-rate-a-third-of-the-best")).report
    assert_admitted(report, "the rule `broken`")
    assert (report.experiments, report.notes[-1]) == ([], "no experiment was run")


def test_a_finding_stands_if_the_search_for_an_edit_fails(as_shipped, monkeypatch):
    outcome = stored(FAULTY)
    monkeypatch.setattr(mending, "candidates", broken)
    mending.mark_editable(outcome.report, outcome.processes, [])
    assert [(finding.code, finding.has_edit) for finding in outcome.report.findings] == [("graph-cut", False)]
