"""The mutation benchmark, on a program whose mutants have known grades."""

import json
import subprocess
import sys

import pytest
from paths import ROOT

pytestmark = pytest.mark.slow
PROGRAM = """import torch
from torch import nn

x = torch.randn(32, 4)
first, branch, last = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1)
optimizer = torch.optim.Adam([*first.parameters(), *branch.parameters(), *last.parameters()], lr=0.01)
for _ in range(30):
    hidden = first(x).tanh()
    skip = hidden * 0.5
    loss = nn.functional.mse_loss(last(skip + branch(hidden)), x[:, :1] * x[:, 1:2])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
open("saved.txt", "w").close()
"""


def benchmark(folder, program):
    (folder / "train.py").write_text(program)
    command = [sys.executable, ROOT / "benchmarks" / "mutation", "--json", "grades.json", "train.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_mutants_are_graded_in_a_copy(tmp_path):
    result = benchmark(tmp_path, PROGRAM)
    assert result.returncode == 0, result.stderr
    grades = {row["name"]: row["grade"] for row in json.loads((tmp_path / "grades.json").read_text())}
    assert grades["detach at train.py:8"] == grades["dropped step at train.py:13"] == "right"
    assert grades["no_grad at train.py:9"] == "valid design"
    assert grades["seed in the loop at train.py:11"] == "same weights"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["grades.json", "train.py"]
    assert (tmp_path / "train.py").read_text() == PROGRAM


def test_a_program_that_is_not_healthy_is_refused(tmp_path):
    result = benchmark(tmp_path, PROGRAM.replace("tanh()", "sign()"))
    assert result.returncode == 1
    assert "the unchanged program raises an alarm" in result.stderr
