import re

import pytest
from answers import answer, check_faulty, check_healthy
from command import gradwhy, report, write
from harness import examples, run_case, run_source
from live import check_live
from paths import cases

from gradwhy.present import terminal

CASES = cases("gluon")
TORCH_WORDS = r"torch|requires_grad|no_grad|nn\.Parameter|param_group|ModuleList|\.parameters\(\)"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_answer_twin_and_output(case):
    (watched, _), bare = check_live(case), run_case(case, watched=False)
    assert watched.stdout.splitlines()[-1:] == bare.stdout.splitlines()[-1:]  # an Estimator prints times before that
    assert (watched.error or "")[:60] == (bare.error or "")[:60]
    assert not re.search(TORCH_WORDS, " ".join(f"{f.message} {f.fix} {f.label}" for f in watched.report.findings))
    if not answer(case).get("healthy"):
        check_healthy(run_case(case, fixed=True), answer(case).get("idle", ()))


def test_the_examples_of_grad_overwritten():
    bad, good = examples("grad-overwritten")
    check_faulty(run_source(bad), ["grad-overwritten"], ["# <- here"])
    check_healthy(run_source(good))


@pytest.mark.parametrize(
    "name, words",
    [
        ("gluon-forward-outside-record", "not in a computational graph"),
        ("generator-backward-forgotten", "not been updated"),
    ],
)
def test_a_crash_is_explained(name, words):
    assert words in " ".join(run_case(CASES[0].with_name(name)).alarms[0].notes)


def test_a_loaded_graph_is_blamed_at_the_line_that_loads_it_with_the_name_of_the_node():
    outcome = run_source("""
        hidden = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, name="fc")
        mx.sym.FullyConnected(mx.sym.sign(hidden, name="binarise"), num_hidden=1, name="out").save("net.json")
        net = nn.SymbolBlock.imports("net.json", "data")
        net.initialize()
        trainer = gluon.Trainer(net.collect_params(), "sgd")
        for _ in range(12):
            with autograd.record():
                loss = (net(nd.random.normal(shape=(8, 4))) - 1).square()
            loss.backward()
            trainer.step(8)
    """)
    check_faulty(outcome, ["zero-gradient"], ["SymbolBlock.imports"], ["fc_weight", "fc_bias"])
    assert "`binarise`" in terminal.render(outcome.report)


def test_the_module_api_is_not_blessed(tmp_path):
    source = """
        import mxnet as mx
        graph = mx.sym.LinearRegressionOutput(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1), name="softmax")
        data = mx.io.NDArrayIter(mx.nd.ones((8, 2)), mx.nd.ones((8, 1)), batch_size=4)
        mx.mod.Module(graph).fit(data, num_epoch=3, eval_metric="mse")
    """
    write(tmp_path, source, training=False)
    result = gradwhy(tmp_path, "run", "--json", "report.json", "train.py")
    assert (result.returncode, report(tmp_path)["verdict"]) == (0, "no-training-seen")
    assert ["Module and Executor API is not supported" in note for note in report(tmp_path)["notes"]] == [True]


def test_an_import_that_fails_beside_a_newer_numpy_gets_the_pin(tmp_path):
    source = """
        import numpy
        numpy.__version__ = "1.26.4"
        del numpy.__deprecated_attrs__["bool"]  # as numpy 1.24 did
        import mxnet
    """
    write(tmp_path, source, training=False)
    result = gradwhy(tmp_path, "run", "train.py")
    assert result.returncode == 1
    assert "'numpy<1.24'" in result.stderr


LOOP = """
net = nn.HybridSequential()
net.add(nn.Dense(16, activation="relu", in_units=8), nn.Dense({outputs}, in_units=16))
net.initialize(mx.init.Xavier())
{prepare}
trainer = gluon.Trainer(net.collect_params(), "adam")
for step in range({steps}):
    x = nd.random.normal(shape=(32, 8)) * (step != 333)
    labels, x = x[:, 0] > 0, x / x.norm()
    with autograd.record():
        loss = gluon.loss.SoftmaxCrossEntropyLoss()(net(x), labels)
    loss.backward()
    trainer.step(32)
"""


@pytest.mark.parametrize("prepare", ["", "net.hybridize()"])
def test_a_late_nan_in_the_data_gets_its_step_and_then_its_line(prepare):
    source = LOOP.format(outputs=2, prepare=prepare, steps=400)
    assert "--trace-from 333" in run_source(source, opening_ops=0).alarms[0].notes[-1]
    check_faulty(run_source(source, opening_ops=0, trace_from=333), ["non-finite"], ["x / x.norm()"])


@pytest.mark.parametrize("prepare", ["", "net.hybridize()"])
def test_a_softmax_over_one_output_is_not_blessed_for_its_rounding_noise(prepare):
    check_faulty(run_source(LOOP.format(outputs=1, prepare=prepare, steps=20)), ["zero-gradient"], ["Softmax"])


def test_a_deep_copy_that_has_lost_its_gradients_is_named():
    outcome = run_source(LOOP.format(outputs=2, prepare="net = copy.deepcopy(net)", steps=20))
    check_faulty(outcome, ["graph-cut"], ["deepcopy"])
