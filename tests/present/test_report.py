import re

import pytest
from command import gradwhy
from harness import run_file, run_source
from paths import ROOT

from gradwhy.config import Config, matches
from gradwhy.diagnose import diagnose, mending
from gradwhy.evidence import Site
from gradwhy.findings import Finding, ParameterStatus, Report
from gradwhy.present import terminal
from gradwhy.text.fold import fold

CUT = """
net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(12):
    hidden = net[0](torch.randn(8, 4)).detach()  {comment}
    optimizer.zero_grad()
    net[1](hidden).square().mean().backward()
    optimizer.step()
"""


def test_the_readme_shows_the_real_report(monkeypatch):
    monkeypatch.chdir(ROOT)
    readme, outcome = (ROOT / "README.md").read_text(), run_file(ROOT / "examples" / "hashing.py")
    mending.mark_editable(outcome.report, outcome.processes, [])
    assert terminal.render(outcome.report) in readme


@pytest.mark.slow
def test_the_readme_shows_the_real_check_and_the_real_patch():
    readme = (ROOT / "README.md").read_text()
    assert gradwhy(ROOT, "check", "examples/slow.py").stderr.partition("   = note")[0] in readme
    result = gradwhy(ROOT, "fix", "examples/hashing.py")
    assert (
        all(line in readme for line in result.stdout.splitlines()) and result.stderr.partition("\nmended")[2] in readme
    )


def test_the_fix_uses_the_names_on_the_line():
    (finding,) = run_source(CUT.format(comment="")).alarms
    assert finding.fix.startswith("use `net[0](torch.randn(8, 4))` itself")


@pytest.mark.parametrize(
    "comment, alarms",
    [
        ("# gradwhy: ignore[frozen, graph-cut]", 0),
        ("# why not  # gradwhy: ignore", 0),
        ("# gradwhy: ignore[frozen]", 1),
    ],
)
def test_a_comment_silences_its_own_codes(comment, alarms):
    outcome = run_source(CUT.format(comment=comment))
    assert (len(outcome.alarms), len(outcome.report.ignored)) == (alarms, 1 - alarms)
    assert outcome.statuses["net.0.weight"] == "stuck"


def test_configuration_silences_codes_and_parameters():
    evidence = [run_source(CUT.format(comment="")).evidence]
    assert diagnose(evidence, Config(ignore=("graph-cut",))).verdict == "learning"
    assert diagnose(evidence, Config(ignore_parameters=("0.*",))).verdict == "learning"
    assert diagnose(evidence, Config(ignore_parameters=("bias",))).findings[0].parameters == ["net.0.weight"]


def test_globs_match_from_a_dot_and_take_brackets_literally():
    assert matches("net.blocks[0].fc.weight", "blocks[0].*")
    assert not matches("net.subblocks[0].fc.weight", "blocks[0].*")


def test_names_fold_by_module():
    everyone = ["net.a.weight", "net.a.bias", "net.b.weight", "net.b.bias", "net.c.weight"]
    assert fold([*everyone[:3], everyone[4]], everyone) == "net.a.* (2), net.b.weight, net.c.weight"


def test_a_thousand_tensors_and_a_hostile_line_fit_a_screen():
    names = [f"net.blocks.{n}.{part}.{kind}" for n in range(250) for part in ("q", "k") for kind in ("weight", "bias")]
    source = f"\tvalue = {'很长' * 50} + [bold]cut\x1b[31m(here) + {'x' * 90}"
    column = source.index("[bold]")
    site = Site("train.py", 12345, column, column + 20, "f", source)
    finding = Finding("graph-cut", "error", "words " * 30, "fix " * 40, site, names[::4], label="label " * 20)
    text = terminal.render(Report("problems", 5, [finding], [ParameterStatus(name, "stuck") for name in names]))
    assert "net.blocks.{0-249}.q.weight (250)" in text
    assert "[bold]cut?[31m(here)" in text
    assert len(text.splitlines()) <= 24
    assert max(len(re.sub("[很长]", "xx", line)) for line in text.splitlines()) <= 80
