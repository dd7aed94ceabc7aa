"""What a GPU needs, shown on the CPU by treating it as a device and counting the calls that would wait for one."""

import collections
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from answers import answer, check_answer
from harness import in_fork, run_case, run_source
from paths import cases
from torch import nn

import gradwhy
from gradwhy.observe.torch import device_batch, guard, measure

WAITING = ("item", "tolist", "cpu", "to", "__bool__", "__float__", "__int__", "__index__")
PACKAGE = str(Path(gradwhy.__file__).parent)


def as_device(_=None):
    measure.on_host = lambda tensor: False


def count_waits(counts, key):
    def counted(name):
        original = getattr(torch.Tensor, name)

        def method(*args, **kwargs):
            counts[key()] += sys._getframe(1).f_code.co_filename.startswith(PACKAGE) and (name != "to" or "cpu" in args)
            return original(*args, **kwargs)

        return method

    for name in WAITING:
        setattr(torch.Tensor, name, counted(name))


def with_optimizer(net, optimizer, step):
    optimizer.step()
    optimizer.zero_grad()


def accumulating_and_clipping(net, optimizer, step):
    if step % 3 == 2:
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def by_hand(net, optimizer, step):
    for p in net.parameters():
        p.data -= 0.01 * p.grad
    net.zero_grad()


@pytest.mark.parametrize("update, steps", [(with_optimizer, 900), (accumulating_and_clipping, 300), (by_hand, 900)])
def test_an_unsampled_backward_waits_for_nothing_and_a_sampled_one_for_one_transfer(update, steps):
    def child():
        as_device()
        net = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh(), nn.Linear(64, 1))
        optimizer = torch.optim.AdamW(net.parameters()) if update is not by_hand else None
        counts, kinds = collections.Counter(), []
        count_waits(counts, lambda: len(kinds))
        with gradwhy.watch() as run:
            observer = run._observer
            for step in range(900):
                traced, sampled = observer.tracing, observer.tracker.sampling
                x = torch.randn(8, 64)
                (net(x) - x[:, :1]).square().mean().backward()
                update(net, optimizer, step)
                traced |= observer.tracing or observer.readings.at_once
                kinds.append("traced" if traced else "sampled" if sampled or observer.tracker.sampling else "unsampled")
        waits = {kind: [counts[step] for step in range(900) if kinds[step] == kind] for kind in kinds}
        return waits, run.report.verdict, run.report.steps

    waits, *outcome = in_fork(child)
    assert outcome == ["learning", steps]
    assert (max(waits["unsampled"]), max(waits["sampled"])) == (0, 1)
    assert len(waits["unsampled"]) > 600


@pytest.mark.parametrize("kind", ["largest", "norm", "subset", "elements", "buckets", "fingerprint"])
def test_batched_measurements_equal_the_plain_ones(kind):
    torch.manual_seed(0)
    tensors = [
        torch.randn(50, 70),
        torch.randn(3, dtype=torch.float64),
        torch.randn(40, 60).T.bfloat16(),
        torch.ones(()),
    ]
    tensors += [
        torch.tensor([1.0, torch.nan]),
        torch.full((9,), 6e4, dtype=torch.float16),
        torch.arange(3),
        torch.eye(3).to_sparse(),
    ]
    (batched,) = device_batch.fetch([device_batch.launch(kind, tensors)])
    for found, expected in zip(batched, map(getattr(measure, kind), tensors), strict=True):
        if expected is None:
            assert found is None
        elif kind == "fingerprint":
            assert found.same(expected)
        else:
            np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_nothing_is_observed_during_graph_capture():
    def capturing(_):
        torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: True
        assert guard.is_capturing()

    source = """
        net = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(net.parameters())
        for _ in range(5):
            net(torch.ones(2)).backward()
            optimizer.step()
    """
    outcome = run_source(source, sabotage=capturing)
    assert (outcome.error, outcome.evidence.time, outcome.evidence.parameters) == (None, 0, {})


@pytest.mark.slow
@pytest.mark.parametrize("case", cases("torch"), ids=lambda case: case.name)
def test_answers_hold_when_measurements_come_late(case):
    outcome = run_case(case, sabotage=as_device, opening_ops=0)
    if "non-finite" in answer(case).get("codes", ()) and "--trace-from" in " ".join(outcome.alarms[0].notes):
        outcome = run_case(case, sabotage=as_device, trace_from=outcome.alarms[0].since)
    check_answer(case, outcome)
