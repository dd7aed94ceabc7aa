"""`ste`, `snapshot` and `weight`, against real MXNet."""

import json
import math
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from gradwhy import snapshot, ste
from gradwhy.errors import InputError
from gradwhy.gluon import weight

AWKWARD = [1e8, -1e8, 6e4, 0.3, -0.3, 2.5, 1e-7, 0.0, -0.0, math.inf, -math.inf, math.nan]
POINTS = [-1.5, -0.25, 0.5, 2.0]

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered", "ignore:Cannot decide type")
both_ways = pytest.mark.parametrize("hybrid", [False, True], ids=["eager", "hybridized"])


@pytest.fixture
def numpy_mode():
    mx.npx.set_np()
    yield
    mx.npx.reset_np()


def bits(array):
    return np.dtype(array.dtype), array.asnumpy().tobytes()


def through(function, x, hybrid, arriving=None):
    """The value of `function(F, x)` inside a block, and the gradient of `x`."""
    block = nn.HybridLambda(function, prefix="")
    block.hybridize(hybrid)
    x.attach_grad()
    with autograd.record():
        y = block(x)
    y.backward(arriving)
    return y, x.grad


@both_ways
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("op", ["sign", "round", "negative", "identity", "sqrt"])
def test_ste_is_exact_and_its_gradient_is_the_identity_at_any_value(hybrid, dtype, op):
    x, arriving = nd.array(AWKWARD, dtype=dtype), nd.arange(1, 13, dtype=dtype)
    y, gradient = through(lambda F, x: ste(getattr(F, op), x), x, hybrid, arriving)
    assert bits(y) == bits(getattr(nd, op)(x))
    assert bits(gradient) == bits(arriving)


@both_ways
def test_backward_gives_the_gradient_and_not_the_value(hybrid):
    x = nd.array(AWKWARD[:-1])
    y, gradient = through(lambda F, x: ste(F.round, x, F.tanh), x, hybrid)
    assert bits(y) == bits(x.round())
    np.testing.assert_allclose(gradient.asnumpy(), 1 - np.tanh(x.asnumpy()) ** 2, atol=1e-6)


def test_weights_in_backward_get_a_gradient_and_those_in_fn_do_not():
    x, inside_fn, inside_backward = nd.array(POINTS), nd.ones(1), nd.ones(1)
    inside_fn.attach_grad(), inside_backward.attach_grad()
    with autograd.record():
        y = ste(lambda x: x.sign() * inside_fn, x, lambda x: inside_backward * x)
    y.backward()
    assert (inside_fn.grad.asscalar(), inside_backward.grad.asscalar()) == (0, sum(POINTS))


@both_ways
@pytest.mark.parametrize(
    ("fn", "given", "returned"),
    [
        (lambda x: x > 0, "float16", "float16"),
        (lambda x: x.astype("int8"), "float32", "float32"),
        (lambda x: x.astype("int32") + 3001, "float16", "float32"),
        (lambda x: x.astype("float16"), "float32", "float16"),
        (lambda x: x.astype("float32") / 3, "float16", "float32"),
    ],
)
def test_fn_may_return_another_dtype(hybrid, fn, given, returned):
    x = nd.array(POINTS, dtype=given)
    y, gradient = through(lambda F, x: ste(fn, x), x, hybrid)
    assert bits(y) == bits(fn(x).astype(returned))
    assert bits(gradient) == bits(nd.ones_like(x))


@both_ways
@pytest.mark.parametrize("fn", [lambda x: -x, lambda x: x > 0])
@pytest.mark.parametrize("values", [AWKWARD[:-1], 0.5])
def test_ste_on_numpy_arrays(numpy_mode, hybrid, fn, values):
    x = mx.np.array(values)
    y, gradient = through(lambda F, x: ste(fn, x), x, hybrid)
    assert (type(y), y.shape, bits(y)) == (mx.np.ndarray, x.shape, bits(fn(x).astype("float32")))
    assert (gradient.asnumpy() == 1).all()


@pytest.mark.parametrize("options", [{}, {"static_alloc": True, "static_shape": True}])
def test_an_exported_block_keeps_the_value_and_the_gradient(tmp_path, options):
    net = nn.HybridSequential()
    net.add(nn.Dense(3), nn.BatchNorm(), nn.HybridLambda(lambda F, h: ste(F.sign, h, F.tanh), prefix=""))
    net.initialize()
    x = nd.random.normal(shape=(5, 4))

    def outcome(block):
        with autograd.record(train_mode=False):
            y = block(x)
        y.backward(train_mode=False)
        return bits(y), block.collect_params()[net[0].weight.name].grad().asnumpy()

    value, gradient = outcome(net)
    net.hybridize(**options)
    hybridized = outcome(net)
    net.export(str(tmp_path / "net"))
    graph = tmp_path / "net-symbol.json"
    loaded = gluon.SymbolBlock.imports(str(graph), "data", str(tmp_path / "net-0000.params"))
    assert "Custom" not in {node["op"] for node in json.loads(graph.read_text())["nodes"]}
    assert gradient.any()
    for other_value, other_gradient in (hybridized, outcome(loaded)):
        assert other_value == value
        np.testing.assert_allclose(other_gradient, gradient, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nd.sum, nd.ones(4)), r"fn \(sum\) changed the shape from \(4,\) to \(1,\)"),
        ((nd.sign, nd.ones(4), nd.sum), r"backward \(sum\) changed the shape"),
        ((nd.NDArray.asnumpy, nd.ones(4)), r"fn \(asnumpy\) must return an NDArray, not ndarray"),
        ((lambda x: nd.ones(4), mx.sym.var("x")), "must return a Symbol, not an array of float32"),
        ((nd.sign, nd.ones(4), lambda x: x.astype("int32")), "returned an array of int32, which has no gradient"),
        ((nd.ones(4), nd.sign), "fn must be a function"),
        ((mx.sym.var("x"), mx.sym.sign), "fn must be a function such as `sign`, not Symbol"),
        ((nd.sign, nd.ones(4, dtype="int32")), "floating-point tensor, not an array of int32"),
        ((mx.sym.sign, mx.sym.var("x", dtype="int32")), "floating-point tensor, not a Symbol of int32"),
        ((nd.sign, gluon.Parameter("w")), "floating-point tensor, not Parameter"),
    ],
)
def test_ste_names_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        ste(*arguments)


def build(ctx=None):
    net = nn.HybridSequential()
    net.add(nn.Dense(3, in_units=3), nn.BatchNorm(in_channels=3), nn.Dense(3, in_units=3))
    net.initialize(ctx=ctx)
    return net


def shift(block, by):
    for parameter in block.collect_params().values():
        parameter.set_data(parameter.list_data()[0] + by)


def state(block):
    return [bits(values) for parameter in block.collect_params().values() for values in parameter.list_data()]


def penalise(start, glob=None):
    with autograd.record():
        distance = start.distance(glob)
    distance.backward()
    return distance.asnumpy().item()


def test_distance_and_its_gradient():
    net = build()
    start = snapshot(net)
    assert (penalise(start), start.changed()) == (0, [])
    shift(net, 0.5)
    assert penalise(start, "0.*") == pytest.approx(12 * 0.25)
    assert not net[2].weight.grad().asnumpy().any()
    assert penalise(start) == pytest.approx(30 * 0.25)
    np.testing.assert_allclose(net[2].weight.grad().asnumpy(), 1, rtol=1e-6)
    assert start.changed() == ["0.weight", "0.bias", "1.gamma", "1.beta", "2.weight", "2.bias"]
    with pytest.raises(InputError, match=r"no parameter matches '0.wieght'; the nearest are 0.weight"):
        start.distance("0.wieght")


@both_ways
def test_the_distance_adds_its_gradient_to_that_of_a_loss(hybrid):
    net, x = build(), nd.random.normal(shape=(8, 3))
    net.hybridize(hybrid)
    start = snapshot(net)
    shift(net, 0.5)
    gradients = []
    for pull in (0, 3):
        with autograd.record():
            loss = net(x).square().mean() + pull * start.distance()
        loss.backward()
        gradients.append(net[0].weight.grad().asnumpy())
    np.testing.assert_allclose(gradients[1] - gradients[0], 3, rtol=1e-4)


@both_ways
def test_restore_keeps_the_trainer_valid_and_can_be_repeated(hybrid):
    net = build()
    net.hybridize(hybrid)
    before, start, array = state(net), snapshot(net), net[2].weight.data()
    trainer = gluon.Trainer(net[2].collect_params(), "sgd")
    for _ in range(2):
        with autograd.record():
            loss = (net(nd.random.normal(shape=(8, 3))) - 1).square()
        loss.backward()
        trainer.step(8)
        assert start.changed() == ["2.weight", "2.bias"]
        start.restore(buffers=False)
        assert (start.changed(), state(net) == before) == ([], False)
        with autograd.record():
            start.restore()
        assert state(net) == before
    assert net[2].weight.data() is array


def test_shared_weights_count_once_under_either_name():
    net, first = nn.Sequential(), nn.Dense(3, in_units=3, use_bias=False)
    net.add(first, nn.Dense(3, in_units=3, use_bias=False, params=first.params))
    net.initialize()
    start = snapshot(net)
    shift(net, 1)
    assert [penalise(start, glob) for glob in (None, "0.*", "1.*")] == pytest.approx([9] * 3)
    assert start.changed() == ["0.weight"]


def test_names_of_every_kind_of_parameter():
    data = mx.sym.var("data")
    net = nn.Block(prefix="net_")
    net.body = gluon.SymbolBlock(mx.sym.BatchNorm(data, name="bn"), data)
    net.rnn = gluon.rnn.RNN(2, input_size=2)
    net.mask = net.params.get_constant("mask", [1.0])
    net.frozen = net.params.get("frozen", shape=1, grad_req="null")
    net.listed = [net.params.get("listed", shape=1)]
    net.initialize()
    net.body(nd.ones((2, 2)))
    before, start = state(net), snapshot(net)
    shift(net, 1)
    recurrent = list(net.rnn._collect_params_with_prefix("rnn"))
    assert start.changed() == ["frozen", "body.bn_gamma", "body.bn_beta", *recurrent, "net_listed"]
    start.restore()
    assert state(net) == before


@pytest.mark.parametrize("by", [1e-5, 300])
def test_distance_in_half_precision_neither_vanishes_nor_overflows(by):
    layer = nn.Dense(100, in_units=100, use_bias=False, dtype="float16")
    layer.initialize("zeros")
    start = snapshot(layer)
    shift(layer, by)
    assert penalise(start) == pytest.approx((layer.weight.data().asnumpy().astype(float) ** 2).sum(), rel=1e-4)


def test_mixed_types_and_infinite_values():
    net = nn.Block()
    net.wide = net.params.get("wide", shape=1, dtype="float64", init="zeros")
    net.mask = net.params.get("mask", shape=3, init="zeros")
    net.initialize()
    net.mask.set_data(nd.array([-math.inf, math.nan, 1]))
    start = snapshot(net)
    assert (penalise(start), start.changed()) == (0, [])
    shift(net, 2)
    assert (penalise(start), net.mask.grad().asnumpy().tolist()) == (8, [0, 0, 4])


def test_a_cast_is_no_movement_and_does_not_round_the_start():
    net = build()
    before, start = state(net), snapshot(net)
    net.cast("float16")
    assert (penalise(start), start.changed()) == (0, [])
    net.cast("float32")
    start.restore()
    assert state(net) == before


def test_several_contexts_count_once_and_are_all_restored():
    net = build([mx.cpu(1), mx.cpu(2)])
    net[2].collect_params().reset_ctx(mx.cpu(3))
    before, start = state(net), snapshot(net)
    shift(net, 1)
    assert penalise(start) == pytest.approx(30)
    assert [gradient.mean().asscalar() for gradient in net[0].bias.list_grad() + net[2].bias.list_grad()] == [2, 0, 2]
    start.restore()
    assert state(net) == before
    net.collect_params().reset_ctx(mx.cpu(4))
    assert (penalise(start), start.changed()) == (0, [])


def test_a_table_with_a_sparse_gradient():
    table = nn.Embedding(4, 2, sparse_grad=True)
    table.initialize("zeros")
    start = snapshot(table)
    shift(table, 1)
    assert (penalise(start), table.weight.grad().asnumpy().tolist()) == (8, [[2, 2]] * 4)


def test_snapshot_in_numpy_mode(numpy_mode):
    net = build()
    before, start = state(net), snapshot(net)
    shift(net, 1)
    assert (type(start.distance()), start.distance().shape) == (mx.np.ndarray, ())
    assert (penalise(start), net[0].bias.grad().tolist()) == (pytest.approx(30), [2] * 3)
    start.restore()
    assert state(net) == before


@pytest.mark.parametrize(
    ("make", "initialise", "message"),
    [
        (lambda: nn.Dense(5, in_units=3), True, r"head.weight changed its shape from \(2, 3\) to \(5, 3\)"),
        (lambda: nn.Dense(2, in_units=3, use_bias=False), True, "parameter head.bias was removed"),
        (lambda: nn.Dense(2, in_units=3), False, r"head.weight has no values yet; call `initialize\(\)`"),
    ],
)
@pytest.mark.parametrize("method", ["distance", "changed", "restore"])
def test_a_rebuilt_block_is_named_and_left_alone(make, initialise, message, method):
    net = nn.Block()
    net.body, net.head = build(), nn.Dense(2, in_units=3)
    net.head.initialize()
    start = snapshot(net)
    shift(net, 1)
    net.head = make()
    if initialise:
        net.head.initialize()
    before = state(net.body)
    with pytest.raises(InputError, match=message):
        getattr(start, method)()
    assert state(net.body) == before


def initialised(block):
    block.initialize()
    return block


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build().collect_params(), "needs a gluon.Block, not ParameterDict"),
        (nn.Flatten, "Flatten has no parameters"),
        (lambda: nn.Dense(1, in_units=1), r"weight has no values yet; call `initialize\(\)` first"),
        (lambda: initialised(nn.Dense(1)), "weight has no values yet, because its initialisation is deferred"),
        (lambda: initialised(gluon.contrib.nn.SparseEmbedding(2, 2)), "weight is stored as row_sparse"),
    ],
)
def test_snapshot_names_bad_input(make, message):
    with pytest.raises(InputError, match=message):
        snapshot(make())


class Regularised(nn.HybridBlock):
    def __init__(self, child, parameter=None, early=False):
        super().__init__()
        self.child, self.early = child, early
        self.find = parameter or (lambda: child.weight)

    def hybrid_forward(self, F, x):
        early = weight(F, self.find()) if self.early else None
        y = self.child(x)
        values = early if self.early else weight(F, self.find())
        return 0 * y.sum() + (values * values).sum()


def check_regulariser(net, x, parameter):
    with autograd.record():
        loss = net(x)
    loss.backward()
    values = parameter.data(x.ctx).asnumpy()
    assert loss.asnumpy().item() == pytest.approx((values**2).sum(), rel=1e-5)
    np.testing.assert_allclose(parameter.grad(x.ctx).asnumpy(), 2 * values, rtol=1e-5)


@both_ways
@pytest.mark.parametrize("contexts", [[mx.cpu()], [mx.cpu(1)], [mx.cpu(1), mx.cpu(2)]])
def test_weight_regularises_a_deferred_child_on_the_inputs_context(hybrid, contexts):
    net = Regularised(nn.Dense(2))
    net.initialize(ctx=contexts)
    net.hybridize(hybrid)
    for ctx in contexts:
        check_regulariser(net, nd.ones((4, 3), ctx), net.child.weight)


@both_ways
def test_weight_in_numpy_mode(numpy_mode, hybrid):
    net = initialised(Regularised(nn.Dense(2)))
    net.hybridize(hybrid)
    check_regulariser(net, mx.np.ones((4, 3)), net.child.weight)


@both_ways
def test_weight_of_a_symbol_block(hybrid):
    data = mx.sym.var("data")
    child = initialised(gluon.SymbolBlock(mx.sym.FullyConnected(data, num_hidden=2, name="fc"), data))
    child(nd.ones((4, 3)))
    net = Regularised(child, lambda: child.params["fc_weight"])
    net.hybridize(hybrid)
    check_regulariser(net, nd.ones((4, 3)), child.params["fc_weight"])


def test_weight_before_a_deferred_child_has_run():
    net = initialised(Regularised(nn.Dense(2), early=True))
    with pytest.raises(InputError, match="has no values until its block has run; call that block first"):
        net(nd.ones((4, 3)))
    net.hybridize()
    check_regulariser(net, nd.ones((4, 3)), net.child.weight)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np, gluon.Parameter("w")), "F must be the `F` that hybrid_forward was given, not numpy"),
        ((nd, nn.Dense(1)), "needs a gluon.Parameter such as `self.dense.weight`, not Dense"),
        ((nd, gluon.Parameter("w", shape=1)), "'w' has not been initialized$"),
    ],
)
def test_weight_names_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        weight(*arguments)


def test_no_framework_is_imported_before_it_is_used():
    program = "import sys, gradwhy.gluon; from gradwhy import snapshot, ste; print({'mxnet', 'torch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
