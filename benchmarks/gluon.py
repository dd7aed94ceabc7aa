"""A small Gluon MLP: `gluon.py eager|hybridized STEPS` prints its seconds and peak megabytes."""

import sys

import mxnet as mx
from mxnet import autograd, gluon, nd
from turns import Turns

steps = int(sys.argv[2])
mx.random.seed(0)
turns = Turns(steps, threads=False)
net = gluon.nn.HybridSequential()
net.add(gluon.nn.Dense(512, activation="relu"), gluon.nn.Dense(512, activation="relu"), gluon.nn.Dense(10))
net.initialize(mx.init.Xavier())
net.hybridize(sys.argv[1] == "hybridized")
criterion = gluon.loss.SoftmaxCrossEntropyLoss()
trainer = gluon.Trainer(net.collect_params(), "adam")
for _ in range(steps):
    x = nd.random.normal(shape=(64, 256))
    with autograd.record():
        loss = criterion(net(x), x[:, :10].argmax(axis=1))
    loss.backward()
    trainer.step(64)
    nd.waitall()  # or the engine would work on in another script's turn
    turns.step()
turns.finish()
