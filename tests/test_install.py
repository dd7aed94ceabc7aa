"""Installed away from the checkout, with no framework at all."""

import subprocess
import sys
from pathlib import Path

import pytest
from command import call

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_both_commands_work(tmp_path, source):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    programs = tmp_path / "env" / "bin"
    subprocess.run([programs / "pip", "install", "--quiet", "--no-compile", requirement], check=True)
    (tmp_path / "train.py").write_text("import sys; print('gradwhy.observe.attach' in sys.modules)")
    for command in ([programs / "gradwhy"], [programs / "python", "-m", "gradwhy"]):
        assert "Good:" in call([*command, "rule", "frozen"], tmp_path).stdout
        result = call([*command, "run", "train.py"], tmp_path)
        assert (result.returncode, result.stdout) == (0, "True\n")
