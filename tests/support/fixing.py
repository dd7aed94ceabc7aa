"""Run the search of `gradwhy fix` with each trial in a fork of the test process, and without a sandbox."""

import contextlib
from pathlib import Path

from checking import study_of, trial
from harness import copy_of, folder_with
from snapshots import outcome_of

from gradwhy.diagnose.mending import Search
from gradwhy.diagnose.proof import Outcome
from gradwhy.editing import patch
from gradwhy.editing.project import Project
from gradwhy.evidence.trials import Change


class Forks:
    def __init__(self, folder, steps, checks):
        self.folder, self.steps, self.checks = folder, steps, checks

    def _with(self, project, action):
        for path, data in project.sources.items():
            Path(path).write_bytes(data)
        try:
            return action()
        finally:
            for path in project.sources:
                Path(path).write_bytes(project.originals[path].data)

    def run(self, project, *_):
        outcome = self._with(project, lambda: trial(self.folder, Change(), self.steps))
        return Outcome(outcome.processes, outcome.report)

    def check(self, project, outcome):
        if self.checks:
            outcome = self._with(project, lambda: outcome_of(study_of(self.folder, self.steps)))
        return Outcome(outcome.processes, outcome.report, is_checked=True)


def fix_folder(folder, steps=300, checks=False, arguments=()):
    """The result of the search, and its diff."""
    runner, project = Forks(folder, steps, checks), Project()
    result = Search(runner, list(arguments)).run(project, runner.run(project))
    with contextlib.chdir(folder):
        return result, patch.diff(result.project).decode()


def fix_case(case, **options):
    with copy_of(case) as folder:
        return fix_folder(folder, **options)


def fix_source(source, **options):
    with folder_with(source) as folder:
        return fix_folder(folder, **options)
