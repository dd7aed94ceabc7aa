"""`history.loss`, `report.loss` and the onsets of findings, from real training."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import in_fork, run_ranks, run_source
from paths import OLD_RUN_FILES

import gradwhy
from gradwhy.config import Config
from gradwhy.runs.reading import Recording
from gradwhy.store.buffer import HistoryBuffer


def train(steps):
    torch.manual_seed(0)
    net = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 20, 0.5)
    losses, checks = [], []
    for step in range(1, steps + 1):
        x = torch.randn(32, 4)
        loss = F.mse_loss(net(x), x[:, :1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
        if step % 20 == 0:
            with torch.no_grad():
                checks.append(F.mse_loss(net(x), x[:, :1]).item())
    return losses, checks


def test_the_table_holds_what_the_script_computed_live_and_from_a_file(tmp_path):
    def watched():
        with gradwhy.watch(save=tmp_path / "run.gradwhy") as run:
            seen = train(40)
        return *seen, dict(run.history.loss), run.report.loss

    losses, checks, live, summary = in_fork(watched)
    run = gradwhy.load(tmp_path / "run.gradwhy")
    table = run.history.loss
    np.testing.assert_equal(dict(table), live)
    assert table["step"].tolist() == [*range(40), 20, 40]
    assert table["phase"].tolist() == ["training"] * 40 + ["validation"] * 2
    np.testing.assert_allclose(table["loss"], losses + checks, rtol=1e-6)
    np.testing.assert_equal(table["learning_rate"], [0.1] * 20 + [0.05] * 20 + [np.nan] * 2)
    with open(table["line"][0].rpartition(":")[0]) as source:
        assert source.readlines()[int(table["line"][0].rpartition(":")[2]) - 1].strip() == "loss.backward()"
    assert table.to_frame().groupby("phase").size().to_dict() == {"training": 40, "validation": 2}
    assert "42 rows" in repr(table)

    assert run.report.loss == summary
    assert (summary.trend, summary["start"]) == ("improved", pytest.approx(losses[0]))
    assert summary.curves[0].values == pytest.approx(losses) and summary.validation[0].values == pytest.approx(checks)
    assert len(repr(summary)) < 200


def test_an_unknown_column_names_the_others():
    with pytest.raises(KeyError, match="line, phase, step, loss, learning_rate"):
        gradwhy.load(OLD_RUN_FILES / "version1.gradwhy").history.loss["rate"]


@pytest.mark.parametrize("name", ["version1.gradwhy", "released.gradwhy"])
def test_an_old_run_file_has_an_empty_table(name):
    run = gradwhy.load(OLD_RUN_FILES / name)
    table = run.history.loss
    assert run.report.loss is None and not table
    assert table.to_frame().shape == (0, 5)
    assert table.plot().texts[0].get_text() == "no loss has been recorded"
    assert "no loss has been recorded" in repr(table)


def test_the_table_has_the_mean_of_the_ranks():
    outcome = run_ranks("""
net = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
optimizer = torch.optim.SGD(net.parameters(), 1e-6)
for _ in range(5):
    optimizer.zero_grad()
    out = net(torch.ones(1, 1)).sum()
    (out - out.item() + 10 * (rank + 1)).backward()
    optimizer.step()
""")
    table = Recording([(evidence, HistoryBuffer()) for evidence in outcome.evidence], Config()).history().loss
    assert table["loss"].tolist() == pytest.approx([15] * 5)


LOOP = """
def fit(steps, clear=99, rate=0.01, cut=False, target=lambda x: x[:, :1]):
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), rate)
    for step in range(steps):
        x = torch.randn(16, 4)
        if step < clear:
            optimizer.zero_grad()
        F.mse_loss(net[2](net[:2](x).detach()) if cut else net(x), target(x)).backward()
        optimizer.step()
    return net
"""
EXPLODES = """
net = nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for step in range(60):
    x = torch.eye(4)
    optimizer.param_groups[0]["lr"] = 0.01 if step < 30 else 0.95
    optimizer.zero_grad()
    F.mse_loss(net(x), x[:, :1] + 1).backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("source", "code", "earliest", "latest"),
    [
        (LOOP + "fit(30, cut=True)", "graph-cut", 0, 0),
        (LOOP + "first = fit(30); second = fit(30, cut=True)", "graph-cut", 30, 30),
        (LOOP + "fit(60, clear=6, rate=1e-3)", "grad-accumulating", 5, 7),
        (LOOP + "first = fit(3); second = fit(9, target=lambda x: x[:, 0])", "loss-broadcast", 3, 3),
        (EXPLODES, "not-improving", 30, 40),
    ],
    ids=["start", "second model", "streak", "second curve", "explosion"],
)
def test_a_finding_s_onset(source, code, earliest, latest):
    (finding,) = run_source(source).alarms
    assert finding.code == code and earliest <= finding.onset <= latest
