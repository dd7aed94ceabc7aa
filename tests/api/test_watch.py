"""`watch()` and `assert_learns`, in the process that trains."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn

import gradwhy
from gradwhy.observe.torch import private


class Net(nn.Module):
    def __init__(self, cut=False):
        super().__init__()
        self.cut = cut
        self.body = nn.Linear(4, 8)
        self.fc = nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.fc(hidden.detach() if self.cut else hidden)


def train(model, optimizer=None, steps=12):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        x = torch.randn(16, 4)
        optimizer.zero_grad()
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()


def line_of(site):
    with open(site.file) as file:
        return file.readlines()[site.line - 1]


def test_a_fault_in_a_model_that_already_exists():
    net = Net(cut=True)
    optimizer = torch.optim.Adam(net.parameters())
    train(net, optimizer)
    with gradwhy.watch(net) as run:
        train(net, optimizer)
    (finding,) = run.report.findings
    assert (run.report.verdict, run.report.steps, finding.code) == ("problems", 12, "graph-cut")
    assert finding["parameters"] == finding.parameters == ["net.body.weight", "net.body.bias"]
    assert "hidden.detach()" in line_of(finding.site)
    assert str(run.report).startswith("error[graph-cut]")


def test_lines_that_ran_before_watching_are_looked_up():
    net = Net()
    head_only = torch.optim.SGD(net.fc.parameters(), lr=0.1)
    with gradwhy.watch() as run:
        train(net, head_only)
    (finding,) = run.report.findings
    assert (finding.code, line_of(finding.site).split()[0]) == ("not-in-optimizer", "head_only")


def test_what_else_lies_in_memory_is_left_out():
    other, net = Net(), Net()
    forgotten = [torch.optim.Adam(other.parameters()), torch.optim.Adam(net.parameters())]
    with gradwhy.watch() as run:
        train(net)
    assert (run.report.verdict, len(run.report.parameters), run.report.notes) == ("learning", 4, [])
    assert not forgotten[0].state


def test_it_can_be_read_on_the_way_stopped_and_started_again():
    net = Net()
    run = gradwhy.watch(keep="fc.bias")
    with pytest.raises(ValueError, match="has not begun"):
        _ = run.report
    run.start()
    train(net, steps=5)
    early = run.history["fc.bias"]
    train(net, steps=5)
    run.stop()
    train(net, steps=100)
    with run:
        train(net, steps=5)
    assert early.steps.tolist() == list(range(6))
    assert run.history["fc.bias"].steps.tolist() == list(range(16))
    assert (run.report.verdict, run.report.steps) == ("learning", 15)


def test_it_leaves_nothing_behind():
    owners = [torch, torch.autograd, torch.overrides, torch.utils, torch.Tensor, nn.Parameter, nn.Module, nn.utils]
    owners += [torch.optim.Optimizer, torch.set_grad_enabled, torch.amp.GradScaler, type(torch.autograd.Variable)]
    train(Net())
    before, threads = [dict(vars(owner)) for owner in owners], threading.active_count()
    net = Net()
    with pytest.raises(KeyError), gradwhy.watch(net, keep="*") as run:
        train(net)
        raise KeyError
    assert [dict(vars(owner)) for owner in owners] == before
    assert (private.mode_stack(), threading.active_count()) == ([], threads)
    weight = weakref.ref(net.fc.weight)
    del net
    gc.collect()
    assert weight() is None
    assert run.history["fc.weight"].values.shape == (13, 1, 8)


def test_same_bits_also_when_nested():
    bare = Net()
    watched = copy.deepcopy(bare)
    torch.manual_seed(1)
    train(bare, steps=40)
    torch.manual_seed(1)
    with gradwhy.watch(keep="*") as outer, gradwhy.watch() as inner:
        train(watched, steps=40)
    assert all(map(torch.equal, bare.parameters(), watched.parameters()))
    assert [(run.report.verdict, run.report.steps) for run in (outer, inner)] == [("learning", 40)] * 2


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        ({"model": "net"}, "not str"),
        ({"every": 0}, "at least 1"),
        ({"every": 1.5}, "whole number"),
        ({"budget": "lots"}, "256MB"),
        ({"keep": True}, "globs"),
        ({"save": "no/such/folder/run.gradwhy"}, "cannot write"),
        ({"save": __file__}, "will not overwrite"),
    ],
)
def test_bad_arguments(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        gradwhy.watch(**arguments)


def test_assert_learns_passes_and_returns_the_report():
    net = Net()
    net.body.requires_grad_(False)
    assert gradwhy.assert_learns(lambda: train(net), frozen=["body.*"]).verdict == "learning"
    assert gradwhy.assert_learns(lambda: train(Net(cut=True)), frozen="body.*").steps == 12


def drift_after_the_last_step():
    net = Net()
    net.body.requires_grad_(False)
    train(net, steps=700)
    net.body.bias.add_(1)
    return net


@pytest.mark.parametrize(
    "action, frozen, complaint",
    [
        (lambda: train(Net(cut=True)), [], r"(?s)cuts the graph.*error\[graph-cut\]"),
        (lambda: train(Net()), ["body.*"], "meant to be frozen, but moved: .*body.weight"),
        (drift_after_the_last_step, ["body.*"], "but moved: net.body.bias\n"),
        (lambda: train(nn.Sequential(Net().requires_grad_(False), nn.Linear(1, 1))), [], "not listed in `frozen`"),
        (lambda: train(Net()), ["bdy.*"], "matches no parameter"),
        (lambda: Net()(torch.ones(4)), [], "no training was seen"),
    ],
)
def test_assert_learns_fails(action, frozen, complaint):
    with pytest.raises(AssertionError, match=complaint):
        gradwhy.assert_learns(action, frozen=frozen)


def test_assert_learns_lets_a_crash_through_with_its_explanation():
    with pytest.raises(RuntimeError, match="does not require grad") as raised:
        gradwhy.assert_learns(lambda: train(Net().requires_grad_(False)))
    assert "error[frozen]" in raised.value.__notes__[0]
