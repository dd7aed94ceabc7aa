"""The observer measures and the rule compares, so another threshold needs no other run."""

import pytest
from harness import run_source
from stretches import count_fast_steps, no_fast_path

from gradwhy import store
from gradwhy.config import Config
from gradwhy.diagnose import context, diagnose, status
from gradwhy.diagnose.rules import optimizer
from gradwhy.store import migration, validation

LOOP = """
net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(600):
    optimizer.param_groups[0]["lr"] = 0.1 * ({share})
    optimizer.zero_grad()
    (net(torch.randn(16, 4)) - 1).square().mean().backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def stored():
    evidence = run_source(LOOP.format(share="1 if step < 100 else 3e-6"), opening_ops=0).evidence
    return validation.validated(migration.decode(store.encode(evidence), 2), mask=False)


def test_a_small_rate(stored, monkeypatch):
    assert not diagnose([stored], Config()).findings
    monkeypatch.setattr(optimizer, "NEGLIGIBLE_RATE", 5e-6)
    (finding,) = diagnose([stored], Config()).findings
    assert (finding.code, finding.label) == ("zero-learning-rate", "500 of 600 steps ran at this rate")


def test_cancelling(stored, monkeypatch):
    (bias,) = filter(status.is_redundant, stored.parameters.values())
    assert bias.path == "0.bias"
    monkeypatch.setattr(status, "CANCELLED", 1e-12)
    assert not status.is_redundant(bias)


def test_convergence(stored, monkeypatch):
    monkeypatch.setattr(context, "CONVERGED", 0.0)
    assert not context.Context(stored).converged
    monkeypatch.setattr(context, "CONVERGED", 0.5)
    assert context.Context(stored).converged


@pytest.mark.parametrize("share", ["0.97**step", "1e-7 if step % 200 > 50 else 1"])
def test_the_fast_path_records_small_rates_as_the_tracker_does(share):
    fast, slow = (
        run_source(LOOP.format(share=share), opening_ops=0, sabotage=how) for how in (count_fast_steps, no_fast_path)
    )
    assert fast.evidence.optimizers[0].groups == slow.evidence.optimizers[0].groups
    assert sum(map(int, fast.stdout.split())) > 400
