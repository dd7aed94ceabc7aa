import importlib.util

import mxnet as mx
import numpy as np
import pytest
from command import gradwhy as command
from command import write
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import gradwhy


def build(hybrid=False):
    mx.random.seed(0)
    net = nn.HybridSequential()
    net.add(nn.Dense(8, activation="tanh", in_units=4), nn.Dense(1, in_units=8))
    net.initialize(mx.init.Xavier())
    net.hybridize(hybrid)
    return net


def train(net, update, steps=20, cut=lambda hidden: hidden, after=lambda: None):
    for _ in range(steps):
        x = nd.random.normal(shape=(16, 4))
        with autograd.record():
            loss = (net[1](cut(net[0](x))) - x[:, :1]).square()
        loss.backward()
        update(16)
        after()


def by_hand(net):
    def update(batch_size):
        for p in net.collect_params().values():
            p.data()[:] -= 0.1 * p.grad() / batch_size

    return update


def with_trainer(net):
    return gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1}).step


def test_this_environment_has_the_plot_extra_and_no_torch():
    assert [bool(importlib.util.find_spec(name)) for name in ("matplotlib", "pandas", "torch")] == [True, True, False]


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("updater", [with_trainer, by_hand])
def test_the_history_equals_copies_taken_by_hand(tmp_path, hybrid, updater):
    net = build(hybrid)
    update, copies = updater(net), [net[0].weight.data().asnumpy()]
    with gradwhy.watch(net, keep="0.weight", save=tmp_path / "run.gradwhy") as run:
        train(net, update, after=lambda: copies.append(net[0].weight.data().asnumpy()))
    for source in (run, gradwhy.load(tmp_path / "run.gradwhy")):
        assert (source.report.verdict, source.report.steps) == ("learning", 20)
        assert np.array_equal(source.history["0.weight"].values, np.stack(copies))
    first = run.history.to_frame().query("step == 1 and parameter == 'net.0.weight'").iloc[0]
    assert first.update_size == pytest.approx(np.linalg.norm(copies[1] - copies[0]), rel=1e-4)
    assert first.update_size == pytest.approx(0.1 * first.gradient_norm / 16, rel=1e-3)


def test_a_gradient_that_is_asked_for_by_keyword_does_not_end_the_watching():
    net = build()
    with gradwhy.watch() as run:
        train(net, with_trainer(net), after=lambda: net[0].weight.grad(ctx=mx.cpu()))
    assert (run.report.complete, run.report.steps) == (True, 20)


def test_blending_a_weight_with_nan_does_not_end_the_watching():
    net = build()
    weight, slow = net[0].weight, nd.full((8, 4), np.nan)
    with gradwhy.watch() as run:
        train(net, with_trainer(net), steps=3, after=lambda: (0.5 * slow + 0.5 * weight.data()).copyto(weight.data()))
    assert (run.report.complete, run.report.steps) == (True, 3)


@pytest.mark.parametrize("is_copy", [False, True])
def test_an_average_that_is_the_live_array_is_found(is_copy):
    def blend():
        average[:] = 0.9 * average + 0.1 * net[0].weight.data()

    net = build()
    with gradwhy.watch() as run:
        average = net[0].weight.data().copy() if is_copy else net[0].weight.data()
        train(net, with_trainer(net), after=blend)
    assert [finding.code for finding in run.report.findings] == ([] if is_copy else ["aliased-snapshot"])


def test_the_rate_is_the_schedulers_and_it_is_not_asked_again():
    calls = []

    class Counting(mx.lr_scheduler.LRScheduler):
        def __call__(self, update):
            calls.append(update)
            return 0.1 / update

    net = build()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"lr_scheduler": Counting()})
    train(net, trainer.step, steps=1)
    per_step = len(calls)
    with gradwhy.watch() as run:
        train(net, trainer.step, steps=4)
    rates = run.history.to_frame().query("parameter == 'net.0.weight'").learning_rate
    assert (list(rates), len(calls)) == (pytest.approx([0.1 / update for update in (2, 3, 4, 5)]), 5 * per_step)


def test_a_fault_is_found_in_a_model_that_has_trained_already_and_nothing_is_left_behind():
    owners = (nd.NDArray, nd.CachedOp, nd.register, autograd, gluon.Block, gluon.Parameter, gluon.Trainer)
    net, before = build(hybrid=True), [dict(vars(owner)) for owner in owners]
    update = with_trainer(net)
    train(net, update)
    with gradwhy.watch() as run:
        train(net, update, cut=lambda hidden: nd.sign(hidden))
    (finding,) = run.report.findings
    assert (finding.code, finding.parameters) == ("zero-gradient", ["net.0.weight", "net.0.bias"])
    assert finding.site.function.endswith("<lambda>")
    assert [dict(vars(owner)) for owner in owners] == before
    assert run.history.plot() is not None


@pytest.mark.parametrize(
    "before, inside, codes", [("add", None, []), (None, "add", []), ("add", "write", ["grad-overwritten"])]
)
def test_a_bare_array_is_said_to_be_overwritten_only_if_its_request_was_seen(before, inside, codes):
    w = nd.ones(3)
    w.attach_grad(before or "write")
    with gradwhy.watch() as run:
        if inside:
            w.attach_grad(inside)
        for _ in range(30):
            for _ in range(3):
                with autograd.record():
                    loss = (w * nd.random.normal(shape=3) - 1).square()
                loss.backward()
            w[:] -= 0.01 * w.grad
            w.grad[:] = 0
    assert ([finding.code for finding in run.report.findings], run.report.steps) == (codes, 30)
    assert any("to have that checked" in note for note in run.report.notes) == (inside is None)


def test_assert_learns():
    net = build()
    net[0].collect_params().setattr("grad_req", "null")
    gradwhy.assert_learns(lambda: train(net, with_trainer(net)), frozen=["0.*"])
    with pytest.raises(AssertionError, match="did not learn"):
        gradwhy.assert_learns(lambda: train(net, with_trainer(net)))


def test_saved_run_page_and_steps_from_the_command_line(tmp_path):
    source = """
        from mxnet import autograd, gluon, nd
        net = gluon.nn.Dense(1)
        net.initialize()
        trainer = gluon.Trainer(net.collect_params(), "sgd")
        for _ in range(100):
            with autograd.record():
                loss = (net(nd.ones((2, 3))) - 1).square()
            loss.backward()
            trainer.step(2)
    """
    write(tmp_path, source, training=False)
    options = ["--steps", "7", "--save", "run.gradwhy", "--keep", "bias", "--html", "page.html", "--explain"]
    result = command(tmp_path, "run", *options, "train.py")
    assert "; 2 of 2 parameters learned in 7 steps" in result.stderr
    assert "gradient by term" in result.stderr
    assert list(gradwhy.load(tmp_path / "run.gradwhy").history["bias"].steps) == list(range(8))
    assert "net.weight" in (tmp_path / "page.html").read_text()
