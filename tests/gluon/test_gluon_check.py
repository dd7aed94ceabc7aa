"""`gradwhy check` tries other rates on a Gluon script."""

import json

import pytest
from command import gradwhy, write

SCRIPT = """\
import sys
import mxnet as mx
from mxnet import autograd, gluon
net = gluon.nn.Sequential()
net.add(gluon.nn.Dense(16, activation="tanh"), gluon.nn.Dense(3))
net.initialize(mx.init.Xavier())
trainer = gluon.Trainer(net.collect_params(), sys.argv[1], {"learning_rate": float(sys.argv[2])})
criterion = gluon.loss.SoftmaxCrossEntropyLoss()
for step in range(110):
    x = mx.nd.random.normal(shape=(32, 4))
    with autograd.record():
        loss = criterion(net(x), x[:, :3].argmax(1))
    loss.backward()
    trainer.step(32)
net.save_parameters("net.params")
"""


@pytest.mark.parametrize(
    ("optimizer", "rate", "found"),
    [("sgd", "1e-4", [("rate-too-low", 7)]), ("adam", "1e-5", [("rate-too-low", 7)]), ("adam", "0.02", [])],
)
def test_the_rate(tmp_path, optimizer, rate, found):
    write(tmp_path, SCRIPT, training=False)
    result = gradwhy(tmp_path, "check", "--json", "-", "train.py", optimizer, rate)
    document = json.loads(result.stdout)
    assert [(each["code"], each["site"]["line"]) for each in document["findings"]] == found, result.stderr
    assert document["experiments"][-1]["outcome"] == ("found" if found else "held")
    assert not (tmp_path / "net.params").exists()
