"""A bias whose gradient cancels is no fault, and one whose gradient is stopped or merely small is not taken for it."""

import pytest
from answers import check_faulty, check_healthy
from harness import run_source

SCRIPT = """
class Shift(nn.HybridBlock):
    def __init__(self, *shape):
        super().__init__()
        self.bias = self.params.get("bias", shape=shape, init=mx.init.Uniform())
    def hybrid_forward(self, F, x, bias):
        return F.broadcast_add(x, bias)
class Net(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.body = nn.HybridSequential()
        self.body.add({layers})
    def hybrid_forward(self, F, batch):
        f, (x, y, z) = self.body, F.split(batch, 3, axis=0)
        return {loss}
net = Net()
net.initialize(mx.init.Xavier())
{hybridize}
trainer = gluon.Trainer(net.collect_params(), "adam", {{"learning_rate": 0.01}})
for step in range(12):
    batch = nd.random.normal(shape=(24, 2, 6, 6))
    with autograd.record():
        loss = net(batch)
    loss.backward()
    trainer.step(8)
"""
DENSE, CONV = 'nn.Dense(8, activation="tanh"), ', 'nn.Conv2D(4, 3, activation="tanh"), '
SHIFT = "Shift(1, 4, 1, 1)"
FIT = "(f(x) - 1).square()"
WGAN = "f(x).mean() - f(y).mean()"
CANCELLING = {
    "batch-norm": ("nn.Dense(8), nn.BatchNorm(), nn.Dense(1)", FIT, "0.bias"),
    "instance-norm": ("nn.Conv2D(4, 3), nn.InstanceNorm(scale=True), nn.Dense(1)", FIT, "0.bias"),
    "softmax": (CONV + "nn.Conv2D(1, 1)", "F.softmax(f(x).flatten()).square()", "1.bias"),
    "triplet": (DENSE + "nn.Dense(4)", "gluon.loss.TripletLoss(5)(f(x), f(y), f(z))", "1.bias"),
    "critic": (CONV + "nn.Conv2D(1, 4)", WGAN, "1.bias"),
    "shift-batch-norm": (CONV + SHIFT + ", nn.BatchNorm(), nn.Dense(1)", FIT, "1.bias"),
    "shift-softmax": (CONV + "Shift(1, 1, 1, 1)", "F.softmax(f(x), axis=1).square()", "1.bias"),
    "shift-critic": (CONV + SHIFT, WGAN, "1.bias"),
    "beta-critic": (CONV + "nn.LayerNorm()", WGAN, "1.beta"),
}
MODES = ["", "net.hybridize()", "net.hybridize(static_alloc=True)"]


@pytest.mark.parametrize("hybridize", MODES)
@pytest.mark.parametrize("case", CANCELLING)
def test_a_bias_that_cancels_is_redundant(case, hybridize):
    layers, loss, bias = CANCELLING[case]
    outcome = run_source(SCRIPT.format(layers=layers, loss=loss, hybridize=hybridize))
    check_healthy(outcome)
    assert {name: s for name, s in outcome.statuses.items() if s != "learning"} == {f"net.body.{bias}": "redundant"}


@pytest.mark.parametrize("hybridize", MODES)
def test_a_bias_with_a_small_gradient_learns(hybridize):
    outcome = run_source(SCRIPT.format(layers=CONV + SHIFT, loss=FIT + " * 1e-7", hybridize=hybridize))
    assert set(outcome.statuses.values()) == {"learning"}


@pytest.mark.parametrize("hybridize", MODES)
def test_a_bias_behind_a_dead_unit_is_stuck_though_the_layer_below_it_learns(hybridize):
    loss = "(lambda h: (h + F.relu(f[1](h) - 99) - 1).square())(f[0](x))"
    outcome = run_source(SCRIPT.format(layers=CONV + SHIFT, loss=loss, hybridize=hybridize))
    check_faulty(outcome, ["zero-gradient"], ["F.relu"])
    assert outcome.statuses["net.body.1.bias"] == "stuck"
