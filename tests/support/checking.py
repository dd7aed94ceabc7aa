"""Run the trials of a check one after another, each in a fork of the test process and without a sandbox."""

from harness import FRAMEWORK, copy_of, folder_with, run_file
from snapshots import outcome_of

from gradwhy.config import Config
from gradwhy.diagnose import experiments
from gradwhy.diagnose.experiments.study import Study, TrialRun
from gradwhy.evidence.trials import Change
from gradwhy.sandbox import seeds


def trial(folder, change, steps):
    def begin(observer):
        seeds.fix()
        FRAMEWORK.begin_trial(observer, change)

    return run_file(folder / "train.py", sabotage=begin, steps=steps)


def study_of(folder, steps=300):
    first = trial(folder, Change(), steps)
    study = Study(first.processes, first.report)
    while wanted := experiments.wanted(study, Config()):
        outcome = trial(folder, wanted[0], study.steps_for(wanted[0]))
        assert not outcome.evidence.failures
        study.done[wanted[0]] = TrialRun(outcome.processes, (outcome.error or "").partition(":")[0])
    return study


def study_case(case, fixed=False):
    with copy_of(case, fixed) as folder:
        return study_of(folder)


def check_source(source, **options):
    with folder_with(source) as folder:
        return outcome_of(study_of(folder, **options))
