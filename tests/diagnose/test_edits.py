"""The edits for every case's findings, from its stored evidence."""

import pytest
from paths import PATCH, cases
from snapshots import outcome_of, stored, stored_study

from gradwhy.catalogue import CODES
from gradwhy.diagnose import edits, mending
from gradwhy.diagnose.proof import Outcome
from gradwhy.editing import patch
from gradwhy.editing.project import Project

# These need to know what the data means, or what the code was meant to work out.
NOT_MECHANICAL = {"no-targets", "input-scale", "labels-unrelated", "wrong-gradient", "grad-overwritten"}


def test_every_other_code_has_edits():
    assert set(CODES) - set(edits.EDITORS) == NOT_MECHANICAL


EDITED_TWICE = {"two-cuts-one-meant"}  # on one line, so only what the first edit removes is in the patch


def changes(diff, signs="+-"):
    return {line for line in diff.splitlines() if line[0] in signs}


@pytest.mark.parametrize("case", [*cases(), *cases("experiments")], ids=lambda case: case.name)
def test_no_editor_fails_and_one_leads_to_the_stored_patch(case, monkeypatch):
    monkeypatch.chdir(case)
    found = outcome_of(stored_study(case)) if case.parent.name == "experiments" else stored(case)
    outcome = Outcome(found.processes, found.report)
    candidates = [each for finding in outcome.alarms for each in mending.candidates(finding, outcome, Project(), [])]
    diffs = [patch.diff(project).decode() for edit, project in candidates if edit.splices]
    assert all(diffs) and not any("gradwhy" in line for diff in diffs for line in changes(diff))
    if (case / PATCH).exists():
        signs = "-" if case.name in EDITED_TWICE else "+-"
        assert any(changes(diff, signs) <= changes((case / PATCH).read_text()) for diff in diffs)
