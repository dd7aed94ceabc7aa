"""A diagnosis goes by what ran, however the line is spelt."""

import pytest
from answers import check_faulty, check_healthy
from harness import run_source

SCRIPT = """
class Net(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.layer = nn.Dense(4, in_units=4)
        {attribute}
    def hybrid_forward(self, F, x, scale):
        x = F.broadcast_mul(self.layer(x).abs(), scale)
        x = {first}
        return {second}
net, two = Net(), 2
net.initialize()
p, params = net.layer.weight, net.collect_params()
{setup}
trainer = gluon.Trainer(params, "sgd")
for step in range({steps}):
    old = p.data()
    with autograd.record():
        loss = net(nd.random.normal(shape=(8, 4)), nd.array([step != 333]))
    loss.backward()
    trainer.step(8)
    {after}
"""


def train(attribute="", first="x", second="x", setup="", steps=12, after="", **options):
    source = SCRIPT.format(attribute=attribute, first=first, second=second, setup=setup, steps=steps, after=after)
    return run_source(source, **options)


@pytest.mark.parametrize("setup", ["", "net.hybridize()"])
def test_a_power_is_suspected_by_its_exponent(setup):
    outcome = train(first="x ** 0.2", second="x ** two", setup=setup, steps=340, opening_ops=0)
    check_faulty(outcome, ["non-finite"], ["x ** 0.2"])
    assert not outcome.alarms[0].related


@pytest.mark.parametrize(
    "line", ["p.data(mx.cpu()).asnumpy() - old.asnumpy()", "old.asnumpy() - p.data().asnumpy()  # data()"]
)
def test_a_kept_array_is_compared_with_the_live_one(line):
    check_faulty(train(after=line), ["aliased-snapshot"], ["old = p.data()"])


@pytest.mark.parametrize(
    "line", ["p.data(mx.cpu()).asnumpy().min(), p.data().asnumpy().max()", "old.asnumpy(), old.asnumpy()  # data()"]
)
def test_reading_it_twice_in_the_same_way_compares_nothing(line):
    check_healthy(train(after=line))


@pytest.mark.parametrize(
    "drawn",
    [
        "self.w = nd.array(np.random.randn(4, 4))",
        "fill = np.random.uniform; self.w = nd.array(fill(-1, 1, (4, 4)) / 10)",
        "self.w = nd.random.normal(shape=(4, 4)) / 10",
    ],
)
def test_a_draw_is_known_by_what_it_gave(drawn):
    check_faulty(train(drawn, "F.dot(x, self.w)"), ["unregistered-parameter"], [drawn])


@pytest.mark.parametrize(
    "fixed",
    [
        "self.w = nd.array(np.eye(4))  # was randn(4, 4)",
        "normal = np.eye; self.w = nd.array(normal(4))",
        "self.w = nd.array(np.random.rand(4, 4) > 0.5)",
    ],
)
def test_a_constant_or_a_mask_is_no_draw(fixed):
    check_healthy(train(fixed, "F.dot(x, self.w)"))


@pytest.mark.parametrize(
    "setup, owner",
    [
        ('held = params; held.grad_req = "null"', "held"),
        ('params_net = net; params_net.grad_req = "null"', "params_net.collect_params()"),
        ('params.setattr("grad_reg", "null")', "params"),
    ],
)
def test_a_fix_tells_a_block_from_its_dict(setup, owner):
    assert train(setup=setup).alarms[0].fix == f'call `{owner}.setattr("grad_req", "null")`'
