"""The Gluon page shows what its examples print."""

import re

import pytest
from command import gradwhy
from paths import ROOT

FOLDER = ROOT / "examples/gluon"
PAGE = (ROOT / "docs/gluon.md").read_text()
SHOWN = dict(re.findall(r"\(\.\./examples/gluon/(\w+\.py)\).*?```text\n(.*?)```", PAGE, re.DOTALL))


@pytest.mark.parametrize("script", sorted(path.name for path in FOLDER.glob("*.py")))
def test_the_output_is_as_shown(script):
    result = gradwhy(FOLDER, "run", script)
    assert SHOWN[script] in result.stdout + result.stderr


@pytest.mark.parametrize("script", ["sign_loss.py", "custom_weight.py"])
def test_the_fix_learns_to_the_stated_loss(script):
    faulty, fixed = gradwhy(FOLDER, "run", script), gradwhy(FOLDER, "run", script, "--fixed")
    assert "gradwhy: learning" in fixed.stderr
    assert f"ends at {fixed.stdout.split()[-1]}, not {faulty.stdout.split()[-1]}" in PAGE
