"""Let the search of `gradwhy fix` mend a mutant, without the experiments of `check`."""

import contextlib
import os

from runs import copy_of, run

from gradwhy.diagnose.mending import Search
from gradwhy.diagnose.proof import Outcome
from gradwhy.editing import patch
from gradwhy.editing.project import Project
from gradwhy.evidence import RunEnding
from gradwhy.findings import Report

PATCH_GRADES = ("the original's weights", "another proved patch", "no patch")


class _Runner:
    def __init__(self, program, files):
        self.program, self.files, self.weights = program, files, {}
        self.folder = copy_of(program, files)

    def run(self, project, *_):
        edited = {os.path.relpath(path, self.folder): data for path, data in project.sources.items()}
        result = run(self.program, self.files | edited, watched=True)
        copy_of(self.program, self.files)  # the search may yet read a file
        self.weights[result.outcome and id(result.outcome.report)] = result
        return result.outcome or Outcome([], Report("no-training-seen", 0, run=RunEnding("killed")))

    def check(self, _, outcome):
        return Outcome(outcome.processes, outcome.report, is_checked=True)


def mend(program, mutant, found, original):
    """Returns its grade, and the diff or else what was tried."""
    runner = _Runner(program, {mutant.file: mutant.text})
    result = Search(runner, program.command).run(Project(), found.outcome)
    if result.unmended or not result.mended:
        return PATCH_GRADES[2], "\n".join(
            f"{each.edit}: {each.reason}" for left in result.unmended for each in left.tried
        )
    with contextlib.chdir(runner.folder):
        diff = patch.diff(result.project).decode()
    return PATCH_GRADES[runner.weights[id(result.last.report)].weights != original.weights], diff
