"""A net that is plainly meant to stay fixed gets a note, as one in `eval()` does in PyTorch."""

import pytest
from answers import check_faulty, check_healthy
from harness import run_source

SCRIPT = """
def build():
    block = nn.HybridSequential()
    block.add(nn.Dense(4, activation="tanh", in_units=4), nn.Dense(4, in_units=4))
    block.initialize(mx.init.Xavier())
    block.hybridize({hybrid})
    return block
def predict(block, x):
    with autograd.predict_mode():
        return block(x)
source = build()
for layer in source:
    layer.bias.set_data(nd.ones(4) / 10)  # as if it had been trained
source.hybridize()
source(nd.ones((1, 4)))
source.save_parameters("stored.params")
source.export("stored")
net, features = build(), build()
{setup}
trainer = gluon.Trainer({held}.collect_params(), "adam")
def train():
    for step in range(20):
        x = nd.random.normal(shape=(8, 4))
        with autograd.record():
            loss = ({output} - x).square()
        loss.backward()
        trainer.step(8)
{run}
"""
LOAD = 'features.load_parameters("stored.params")'
FIXED = {
    "predict-mode": {"output": "predict(features, net(x))"},
    "loaded": {"setup": LOAD},
    "both-loaded": {"setup": LOAD + '\nnet.load_parameters("stored.params")'},
    "imported": {"setup": 'features = nn.SymbolBlock.imports("stored-symbol.json", "data", "stored-0000.params")'},
    "extractor": {"setup": LOAD, "output": "net(features(x))"},
}
FORGOTTEN = {
    "fresh-net": {},
    "also-in-training-mode": {"output": "features(net(x)) + predict(features, net(x))"},
    "drawn-again": {"setup": LOAD + "\nfeatures.initialize(force_reinit=True)"},
    "layer": {"held": "net[0]", "output": "net(x)"},
    "layer-of-a-loaded-net": {"setup": LOAD, "held": "features[0]", "output": "features(x)"},
    "layer-in-predict-mode": {"held": "net[0]", "output": "predict(net, x)"},
}


def script(hybrid=False, setup="", held="net", output="features(net(x))", run="train()"):
    return SCRIPT.format(hybrid=hybrid, setup=setup, held=held, output=output, run=run)


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("case", FIXED)
def test_a_fixed_net_is_only_noted(case, hybrid):
    outcome = run_source(script(hybrid, **FIXED[case]))
    check_healthy(outcome)
    assert [(f.level, f.code, len(f.parameters)) for f in outcome.report.findings] == [("note", "not-in-optimizer", 4)]


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("case", FORGOTTEN)
def test_what_is_forgotten_is_found(case, hybrid):
    check_faulty(run_source(script(hybrid, **FORGOTTEN[case])), ["not-in-optimizer"], ["Trainer("])


def test_a_loaded_net_is_no_excuse_if_nothing_else_trains():
    source = script(setup=LOAD, output="features(x)").replace("trainer = ", "# ").replace("trainer.step(8)", "")
    check_faulty(run_source(source), ["not-in-optimizer"], ["backward"])


@pytest.mark.parametrize(
    "case, level",
    [
        (FIXED["loaded"], "note"),
        (FIXED["imported"], "note"),
        ({"setup": "load = lambda block: block.load_parameters('stored.params')\nload(features)"}, "note"),
        (FORGOTTEN["fresh-net"], "warning"),
        ({"setup": f"if False:\n    {LOAD}"}, "warning"),
        (FORGOTTEN["layer-of-a-loaded-net"], "error"),
    ],
)
def test_loading_counts_though_it_came_before_watching(case, level):
    run = "import gradwhy\nwith gradwhy.watch() as run:\n    train()\nprint(*[f.level for f in run.report.findings])"
    outcome = run_source(script(run=run, **case), watched=False)
    assert (outcome.stdout.splitlines()[-1], outcome.error) == (level, None)
