"""The rules of `gradwhy check`, from stored trials and without a framework."""

import pytest
from answers import check_answer
from msgspec.structs import replace
from paths import CASES, cases
from snapshots import outcome_of, stored_study

from gradwhy.config import Config
from gradwhy.diagnose import experiments
from gradwhy.diagnose.experiments.study import TrialRun
from gradwhy.evidence import Evidence


def study(name):
    return stored_study(CASES / "experiments" / name)


def rows(report):
    return {each.name: (each.outcome, each.detail) for each in report.experiments}


@pytest.mark.parametrize("case", cases("experiments"), ids=lambda case: case.name)
def test_stored_trials_give_the_answer(case):
    found = stored_study(case)
    assert not experiments.wanted(found, Config()), "run `python3 tasks.py evidence`"
    check_answer(case, outcome_of(found))


def test_the_probe_is_wanted_first_and_a_fault_that_it_finds_ends_the_check():
    found = study("lstm-takes-batch-as-time")
    done, found.done = found.done, {}
    probe, *others = experiments.wanted(found, Config())
    assert (probe.kind, sorted(change.factor for change in others)) == ("probe", [0.1, 10])
    found.done = {probe: done[probe]}
    assert experiments.wanted(found, Config()) == []


def test_a_run_that_learns_well_needs_no_trial_of_the_rate():
    assert [change.kind for change in study("ok-autoencoder-target-is-input").done] == ["probe"]


def test_trials_that_were_not_run_hold_nothing():
    found = study("sgd-at-adam-rate")
    found.done = {change: run for change, run in found.done.items() if change.kind == "probe"}
    report = experiments.conclude(found, Config(), "the time limit was reached")
    assert rows(report)["rate"] == rows(report)["labels"] == ("not-tried", "the time limit was reached")
    assert rows(report)["samples"][0] == "held"
    assert "the time limit was reached, so this is what is known so far" in report.notes


def test_a_trial_that_dies_at_once_is_reported_as_not_run():
    found = study("sgd-at-adam-rate")
    found.done = dict.fromkeys(found.done, TrialRun([Evidence()], "OSError"))
    report = outcome_of(found).report
    assert set(rows(report).values()) >= {("not-tried", "its trial ended with OSError at step 0")}
    assert not any(each.outcome == "found" for each in report.experiments)
    assert rows(report)["rate"][0] == "not-tried"


def test_a_trial_that_dies_late_is_judged_on_what_it_ran():
    found = study("sgd-at-adam-rate")
    for change, run in found.done.items():
        if change.factor != 1:
            (curve,) = run.processes[0].curves
            half = replace(curve.series, points=curve.series.points[: len(curve.series.points) // 2])
            found.done[change] = TrialRun([replace(run.processes[0], curves=[replace(curve, series=half)])], "OSError")
    assert [finding.code for finding in outcome_of(found).alarms] == ["rate-too-low"]


def test_an_ignored_finding_lets_the_later_experiments_run():
    found, config = study("sine-backward-reads-output"), Config(ignore=("wrong-gradient",))
    assert rows(experiments.conclude(found, config, "halted"))["backward"][1].endswith("and that is ignored")
    assert sorted(change.factor for change in experiments.wanted(found, config)) == [0.1, 10]
