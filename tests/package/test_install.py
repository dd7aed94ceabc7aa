"""Installed away from the checkout, with no framework at all."""

import shutil
import subprocess
import sys
import sysconfig

import pytest
from command import call
from paths import ROOT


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
    (tmp_path / "train.py").write_text("import sys; print('gradwhy.observe.process.attach' in sys.modules)")
    for command in ([programs / "gradwhy"], [programs / "python", "-m", "gradwhy"]):
        assert "Good:" in call([*command, "rule", "frozen"], tmp_path).stdout
        result = call([*command, "run", "train.py"], tmp_path)
        assert (result.returncode, result.stdout) == (0, "True\n")


@pytest.mark.slow
def test_run_check_and_fix_work_from_a_wheel(tmp_path):
    """It borrows this environment's torch, as a plain folder, in which the checkout's own link is not followed."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
    programs, environment = tmp_path / "env" / "bin", {"PYTHONPATH": ""}
    subprocess.run([programs / "pip", "install", "--quiet", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    (next((tmp_path / "env").glob("lib/*/site-packages")) / "torch.pth").write_text(sysconfig.get_path("purelib"))
    where = call([programs / "python", "-c", "import gradwhy; print(gradwhy.__file__)"], tmp_path, environment)
    assert where.stdout.startswith(str(tmp_path))
    shutil.copy(ROOT / "examples" / "hashing.py", tmp_path)
    commands = (["run", "--html", "page.html"], ["fix", "--apply"], ["check"])
    results = [call([programs / "gradwhy", *command, "hashing.py"], tmp_path, environment) for command in commands]
    assert [result.returncode for result in results] == [1, 0, 0], results
    assert "gradwhy: learning" in results[2].stderr
