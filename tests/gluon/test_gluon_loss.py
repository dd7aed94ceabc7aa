"""The loss curve in Gluon, and the findings that need only that."""

import json
import math

import numpy as np
import pytest
from answers import check_faulty, check_healthy
from harness import run_source

SCRIPT = """
centres = nd.random.normal(shape=(4, 8))
def batch():
    y = nd.random.randint(0, 4, (32,)).astype("float32")
    return centres.take(y) + 0.7 * nd.random.normal(shape=(32, 8)), y
net = nn.HybridSequential()
net.add(nn.Dense(16, activation="relu"), nn.Dense({outputs}))
net.initialize(mx.init.Xavier())
criterion = gluon.loss.{criterion}()
for block in (net, criterion):
    block.hybridize({hybrid})
trainer = gluon.Trainer(net.collect_params(), {optimizer})
seen, held = [], []
for step in range({steps}):
    x, y = batch()
    {before}
    with autograd.record():
        loss = {sign}criterion(net(x), y)
    loss.backward()
    trainer.step(32)
    seen.append(loss.mean())
    {after}
print([[float(value.asscalar()) for value in values] for values in (seen, held)])
"""
DEFAULTS = {
    "outputs": 4,
    "criterion": "SoftmaxCrossEntropyLoss",
    "hybrid": False,
    "optimizer": '"adam", {"learning_rate": 0.01}',
    "steps": 150,
    "before": "pass",
    "sign": "",
    "after": "pass",
}
MODES = [False, True, "static_alloc=True, static_shape=True"]
SQUARED = {"outputs": 1, "criterion": "L2Loss", "before": "x = nd.random.normal(shape=(32, 8)); y = 2 * x[:, 0]"}


def script(**changes):
    return SCRIPT.format(**DEFAULTS | changes)


@pytest.mark.parametrize("hybrid", MODES)
def test_the_curve_holds_the_users_numbers_and_the_bits_are_the_same(hybrid):
    validate = "if step % 50 == 49: x, y = batch(); held.append(criterion(net(x), y).mean())"
    source = script(hybrid=hybrid, after=validate)
    outcome = run_source(source, opening_ops=0)
    check_healthy(outcome)
    assert outcome.stdout == run_source(source, watched=False).stdout
    (seen, held), (loss,), (validation,) = json.loads(outcome.stdout), outcome.report.losses, outcome.report.validations
    parts = np.split(np.array(seen), np.array(loss.steps[:-1]) + 1)
    np.testing.assert_allclose(loss.values, [part.mean() for part in parts], rtol=1e-4)
    assert (loss.trend, loss.rates[-1], loss.constant) == ("improved", 0.01, pytest.approx(math.log(4), rel=0.03))
    assert (validation.steps, validation.values) == ([50, 100, 150], pytest.approx(held, rel=1e-4))


def test_the_constant_guess_of_a_squared_error_is_halved_as_the_loss_is():
    assert run_source(script(**SQUARED)).report.losses[0].constant == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize("hybrid", MODES[:2])
def test_shuffled_inputs_do_not_improve(hybrid):
    outcome = run_source(script(hybrid=hybrid, before="x = nd.random.shuffle(x)", steps=300))
    check_faulty(outcome, ["not-improving"], ["criterion(net"])


@pytest.mark.parametrize("hybrid", MODES[:2])
def test_a_flipped_sign_makes_the_loss_rise(hybrid):
    check_faulty(run_source(script(hybrid=hybrid, sign="-", steps=60)), ["loss-rising"], ["-criterion"])


def test_divergence_is_blamed_on_the_rate():
    outcome = run_source(script(**SQUARED, optimizer='"sgd", {"learning_rate": 5}', steps=40))
    check_faulty(outcome, ["non-finite", "zero-gradient"], ["Trainer("])
    assert "lower the rate" in outcome.alarms[0].fix
