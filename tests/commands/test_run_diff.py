"""`gradwhy diff` on two runs."""

import json

import pytest
from command import gradwhy, write
from harness import run_source
from paths import OLD_RUN_FILES

from gradwhy.diagnose.comparison import compare

SCRIPT = """
import torch
from torch import nn
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
for step in range(200):
    x = torch.randn(64, 8)
    y = x[:, :3].argmax(1)
    optimizer.zero_grad()
    nn.functional.cross_entropy(net(x), y).backward()
    optimizer.step()
    scheduler.step()
"""


@pytest.fixture(scope="module")
def good():
    return run_source(SCRIPT)


def against(good, *changes):
    source = SCRIPT
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        source = source.replace(old, new)
    bad = run_source(source)
    return compare(("good", "bad"), (good.processes, good.report), (bad.processes, bad.report))


@pytest.mark.parametrize(
    ("old", "new", "reason", "step"),
    [
        ("lr=0.1", "lr=1e-4", "the rate of `optimizer` is 0.0001, and was 0.1", 0),
        ("lr=0.1", "lr=1e9", "the rate of `optimizer` is 1e+09, and was 0.1", 0),
        ("net(x)", "net(x * 255)", "the mean and spread of the input are", 0),
        (
            "optim.SGD(net.parameters(), lr=0.1, momentum=0.5",
            "optim.Adam(net.parameters(), lr=0.1",
            "`optimizer` is Adam",
            0,
        ),
        ("momentum=0.5", "momentum=0.5, weight_decay=1", "the `weight_decay` of `optimizer` is 1, and was 0", 0),
        ("1000)", "40, 0.4)", "the rate takes another course", 40),
        (
            "    x = torch",
            "    if step == 20: net[0].requires_grad_(False)\n    x = torch",
            "net.0.* (2): now frozen",
            20,
        ),
        ("net(x), y", "net(x).softmax(1), y", "new error[loss-input-mismatch]", 0),
        ("16", "2", "`net.0.weight` has shape (2, 8), and was (16, 8)", 0),
        (
            "nn.ReLU(), nn.Linear(16, 3)",
            "nn.ReLU(), nn.Linear(16, 3), nn.LayerNorm(3)",
            "new parameters: net.3.* (2)",
            0,
        ),
    ],
)
def test_the_reason_comes_first_with_its_step(good, old, new, reason, step):
    first = against(good, old, new).differences[0]
    assert first.message.startswith(reason) and abs(first.step - step) <= 2, first


def test_a_large_change_comes_before_small_ones(good):
    found = against(good, "lr=0.1", "lr=0.08", "(64, 8)", "(48, 8)", "net(x)", "net(x / 100)")
    assert [each.topic for each in found.differences] == ["data", "finding", "optimizer", "data", "loss"]


def test_the_losses_part_where_the_change_takes_effect(good):
    found = against(good, "    optimizer.zero", "    y = y if step < 120 else y.roll(1)\n    optimizer.zero")
    assert 118 <= found.parts_at <= 120 <= found.differences[0].step


def test_another_seed_or_name_is_no_difference(good):
    assert against(good, "manual_seed(0)", "manual_seed(1)", "net", "model").differences == []


def test_other_versions_are_named(good):
    bad = run_source(SCRIPT)
    bad.report.setup.versions["numpy"] = "0.1"
    (found,) = compare(("good", "bad"), (good.processes, good.report), (bad.processes, bad.report)).differences
    assert found.message.startswith("other versions: numpy 0.1 (was ")


@pytest.mark.slow
def test_the_command(tmp_path):
    for name, rate in (("good", "0.1"), ("bad", "1e-4")):
        write(tmp_path, SCRIPT.replace("0.1", rate), training=False)
        gradwhy(tmp_path, "run", "--save", f"{name}.gradwhy", "train.py")
    result = gradwhy(tmp_path, "diff", "good.gradwhy", "bad.gradwhy", "--json", "-", "--html", "page.html")
    assert result.returncode == 0 and " 1. optimizer: the rate of `optimizer` is 0.0001" in result.stderr
    comparison = json.loads(result.stdout)["comparison"]
    assert comparison["differences"][0]["site"]["line"] == 6
    assert comparison["old"]["loss"]["end"] < comparison["new"]["loss"]["end"]
    assert (tmp_path / "page.html").read_text().count('<path class="solid"') == 4  # two losses and two rates
    assert "no difference was found" in gradwhy(tmp_path, "diff", "good.gradwhy", "good.gradwhy").stdout
    old = gradwhy(tmp_path, "diff", next(OLD_RUN_FILES.glob("version1.gradwhy")), "bad.gradwhy", "--html", "page.html")
    assert old.returncode == 0 and "the losses were not compared" in old.stdout and "parameters" in old.stdout


def test_a_run_is_not_compared_with_a_checkpoint(tmp_path):
    (tmp_path / "model.pt").write_text("weights")
    result = gradwhy(tmp_path, "diff", "model.pt", next(OLD_RUN_FILES.glob("*.gradwhy")))
    assert result.returncode == 2 and "is a saved run and model.pt is not" in result.stderr
