"""Every PyTorch case, live. Each run is a fork of this process, which has imported torch."""

import shutil

import pytest
import torch.distributed.fsdp  # noqa: F401, once, for all the forks
from answers import answer, check_healthy
from command import gradwhy, report
from harness import run_case
from live import check_live, faulty
from paths import CASES, cases
from snapshots import stored

pytestmark = pytest.mark.slow
ALL = cases("torch") + cases("ranks")


@pytest.mark.parametrize("case", ALL, ids=lambda case: case.name)
def test_answer_and_output(case):
    bare = run_case(case, watched=False)
    for watched in check_live(case):
        assert (watched.stdout, watched.error) == (bare.stdout, bare.error)


@pytest.mark.parametrize("case", faulty(ALL), ids=lambda case: case.name)
def test_fixed_twin_raises_no_alarm(case):
    check_healthy(run_case(case, fixed=True), answer(case).get("idle", ()))


@pytest.mark.parametrize("name", ["seed-numpy-encode", "rounded-code-adamw", "ok-cli-exit", "ok-gan-detach"])
def test_the_real_command_says_what_a_fork_does(tmp_path, name):
    case = CASES / "torch" / name
    shutil.copytree(case, tmp_path, dirs_exist_ok=True)
    gradwhy(tmp_path, "run", "--json", "report.json", "train.py")
    document, expected = report(tmp_path), stored(case)
    assert (document["verdict"], document["steps"]) == (expected.report.verdict, expected.report.steps)
    assert [(f["code"], f["site"]["file"], f["site"]["line"]) for f in document["findings"]] == [
        (f.code, f.site.file, f.site.line) for f in expected.report.findings
    ]
    assert {parameter["name"]: parameter["status"] for parameter in document["parameters"]} == expected.statuses
