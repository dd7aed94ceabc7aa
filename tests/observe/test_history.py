"""The history equals clones taken by hand, bit for bit."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gradwhy
from gradwhy.launch.options import Options
from gradwhy.store.buffer import MAX_FIGURE_STEPS, Copy, HistoryBuffer


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 40), nn.Tanh(), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 1)).to(dtype)


def backward(net):
    x = torch.randn(16, 4).to(net[0].weight.dtype)
    net.zero_grad()
    loss = (net(x) - x[:, :1]).square().mean()
    loss.backward()
    return loss


def with_optimizer(net):
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    return lambda: (backward(net), optimizer.step())


def with_closure(net):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    return lambda: optimizer.step(lambda: backward(net))


def with_two_optimizers(net):
    first, second = torch.optim.Adam(net[0].parameters()), torch.optim.Adam(net[1:].parameters())
    return lambda: (backward(net), first.step(), backward(net), second.step())


def by_hand(net):
    def step():
        backward(net)
        for p in net.parameters():
            p.data -= 0.1 * p.grad

    return step


def clones(net, step, count):
    taken = [copy.deepcopy(net.state_dict())]
    for _ in range(count):
        step()
        taken.append(copy.deepcopy(net.state_dict()))
    return taken


def assert_equal(track, taken, name):
    expected = torch.stack([taken[step][name] for step in track.steps])
    expected = expected.float() if expected.dtype is torch.bfloat16 else expected
    assert (track.values.dtype, track.values.tobytes()) == (expected.numpy().dtype, expected.numpy().tobytes())


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("every", [1, 7])
@pytest.mark.parametrize(
    "style, dtype",
    [(style, torch.float32) for style in (with_optimizer, with_closure, with_two_optimizers, by_hand)]
    + [(with_optimizer, torch.bfloat16), (with_closure, torch.float16), (with_optimizer, torch.float64)],
)
def test_copies_equal_clones(tmp_path, monkeypatch, style, dtype, every, saved, opening):
    monkeypatch.setattr("gradwhy.api.watch.Options", partial(Options, **opening))
    net = network(dtype)
    path = tmp_path / "run.gradwhy" if saved else None
    with gradwhy.watch(net, keep="*", every=every, save=path, budget="200kB" if saved else "1GB") as run:
        taken = clones(net, style(net), 90)
    for history in [run.history, *([gradwhy.load(path).history] if saved else [])]:
        for name in taken[0]:
            assert history[name].steps.tolist() == sorted({*range(0, 90, every), 90})
            assert_equal(history[name], taken, name)
        assert not history.thinned


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("style", [with_optimizer, by_hand])
def test_reading_on_the_way_gives_the_latest_and_changes_nothing(tmp_path, style, saved):
    net = network()
    step = style(net)
    with gradwhy.watch(keep="4.bias", every=4, save=tmp_path / "run" if saved else None) as run:
        for number in range(1, 11):
            step()
            track = run.history["4.bias"]
            assert (track.steps[-1], track.values[-1].tolist()) == (number, net[4].bias.tolist())
    assert run.history["4.bias"].steps.tolist() == [0, 4, 8, 10]
    assert run.report.verdict == "learning"


def test_the_last_copy_is_the_last_step_even_if_the_best_is_restored_after_it():
    net = network()
    with gradwhy.watch(keep="*", every=10) as run:
        taken = clones(net, with_optimizer(net), 25)
        net.load_state_dict(taken[3])
    assert run.history["0.weight"].steps.tolist() == [0, 10, 20, 25]
    assert_equal(run.history["0.weight"], taken, "0.weight")


def test_thinning_keeps_true_copies_and_says_so():
    net = network()
    with gradwhy.watch(keep="2.weight", budget="70kB") as run:
        taken = clones(net, with_optimizer(net), 101)
    track = run.history["2.weight"]
    assert track.steps.tolist() == [0, 16, 32, 48, 64, 80, 96, 101]
    assert_equal(track, taken, "2.weight")
    assert run.history.thinned
    assert "every 16 steps" in repr(run.history)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 600), st.integers(1, 9), st.integers(2, 40), st.lists(st.integers(1, 300), min_size=1, max_size=3)
)
def test_thinning_is_even_within_budget_and_keeps_both_ends(last, every, capacity, sizes):
    def value(number, step):
        return Copy("float32", np.full(sizes[number], step, np.float32))

    numbers = range(len(sizes))
    buffer = HistoryBuffer(every, capacity * sum(value(number, 0).size for number in numbers))
    for step in range(last + 1):
        for number in numbers if buffer.wants(step) or step == last else ():
            buffer.add_copy(number, step, value(number, step))
            assert sum(c.size for n in numbers for c in buffer.copies(n, buffer.kept_steps(n))) <= buffer.budget
    for number in numbers:
        steps = buffer.kept_steps(number)
        assert steps == sorted({*range(0, last, buffer.stride), last})
        assert [taken.bits[0] for taken in buffer.copies(number, steps)] == steps
        assert buffer.stride == every or len(steps) >= capacity // 2  # no thinner than it had to be


def test_figures_stay_bounded_and_spread_over_the_run():
    buffer = HistoryBuffer(1, 0)
    for step in range(1, 5001):
        buffer.add_figures(step, {1: [0.0] * 5})
    steps = list(buffer.figures())
    assert (len(steps), steps[0], steps[-1]) == (MAX_FIGURE_STEPS, 1, 5000)
    assert np.diff(steps).max() <= 3 * 5000 / MAX_FIGURE_STEPS


@pytest.mark.parametrize("style", [with_optimizer, with_closure, by_hand])
def test_figures_equal_those_worked_out_by_hand(style):
    net = network()
    step, weights, gradients = style(net), [net[2].weight.detach().clone()], [None]
    with gradwhy.watch() as run:
        for _ in range(150):
            step()
            weights.append(net[2].weight.detach().clone())
            gradients.append(net[2].weight.grad.norm().item())
    frame = run.history.to_frame()
    rows = frame[frame.parameter == "net.2.weight"]
    assert (rows.step.iloc[0], rows.step.iloc[-1]) == (1, 150)
    assert rows.drift.tolist() == pytest.approx([(weights[n] - weights[0]).norm().item() for n in rows.step], rel=1e-4)
    rows = rows.dropna(subset="update_size")
    assert len(rows) > 20
    for row in rows.itertuples():
        size = (weights[row.step] - weights[row.step - 1]).norm().item()
        expected = gradients[row.step], size, size / weights[row.step - 1].norm().item()
        assert (row.gradient_norm, row.update_size, row.update_ratio) == pytest.approx(expected, rel=1e-4)
    assert set(rows.learning_rate.fillna(-1)) == {{with_optimizer: 0.01, with_closure: 0.1, by_hand: -1}[style]}


def test_large_tensors_are_estimated_even_if_few_rows_move():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(200_000, 16), nn.Linear(16, 1500), nn.Linear(1500, 1500))
    start, optimizer = copy.deepcopy(net), torch.optim.SGD(net.parameters(), lr=0.5)
    with gradwhy.watch() as run:
        for _ in range(4):
            optimizer.zero_grad()
            net(torch.randint(200_000, (8,))).square().mean().backward()
            optimizer.step()
    for index in (0, 2):
        track = run.history[f"{index}.weight"]
        assert track.estimated
        assert track.figures["drift"][-1] == pytest.approx(
            (net[index].weight - start[index].weight).norm().item(), rel=0.25
        )


def test_names():
    net = network()
    with gradwhy.watch(keep=["0.*"]) as run:
        with_optimizer(net)()
    history = run.history
    assert history["0.weight"].name == history["net.0.weight"].name == "net.0.weight"
    with pytest.raises(KeyError, match=r"ambiguous: it ends net\.0\.weight, net\.2\.weight"):
        history["weight"]
    with pytest.raises(KeyError, match=r"nearest are net\.2\.weight"):
        history["net.2.wieght"]
    with pytest.raises(ValueError, match=r"keep='net\.2\.bias'"):
        _ = history["2.bias"].values


@pytest.mark.parametrize(
    "arguments, message",
    [({"keep": "5.weight"}, "matches no parameter"), ({"keep": "2.weight", "budget": 1000}, "none is kept")],
)
def test_a_useless_keep_is_said_at_the_first_step(capsys, arguments, message):
    net = network()
    with gradwhy.watch(**arguments) as run:
        with_optimizer(net)()
        assert message in capsys.readouterr().err
    assert message in run.history.notes[0]
