"""Every recipe prints what its page says, and raises no alarm."""

import re

import pytest
from answers import check_healthy
from harness import run_file
from paths import ROOT

SCRIPTS = sorted((ROOT / "examples/recipes").glob("*.py"))
PAGE = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
STATED = dict(re.findall(r"\(\.\./examples/recipes/(\w+\.py)\).*?```text\n(.*?)```", PAGE, re.DOTALL))


def results(text):
    lines = (line.split(": ") for line in text.splitlines())
    return {label: float(value) if re.fullmatch(r"-?[\d.]+", value) else value for label, value in lines}


def roughly(value):
    # Another processor rounds otherwise, and a search or a `sign` magnifies that.
    return pytest.approx(value, rel=0.02, abs=0.002) if isinstance(value, float) else value


def test_the_page_and_the_folder_have_the_same_recipes():
    assert sorted(STATED) == [script.name for script in SCRIPTS] != []


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_recipe_prints_what_the_page_states(script):
    outcome = run_file(script)
    assert outcome.error is None, outcome.error
    assert results(outcome.stdout) == {label: roughly(value) for label, value in results(STATED[script.name]).items()}
    if script.stem == "shared_block":  # it takes no step, so there is no learning to see
        assert outcome.report.complete, outcome.report.notes
        assert not outcome.alarms
    else:
        check_healthy(outcome)
