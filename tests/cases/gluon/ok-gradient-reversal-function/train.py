import math

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class Reverse(autograd.Function):
    def __init__(self, strength):
        super().__init__()
        self.strength = strength

    def forward(self, x):
        return nd.array(np.clip(x.asnumpy(), -10, 10))

    def backward(self, dy):
        return -self.strength * dy


mx.random.seed(27)
source = nd.random.normal(shape=(64, 6))
shifted = nd.random.normal(shape=(64, 6)) + nd.array([0, 0, 0, 0, 1.5, 1.5])
label = source[:, 0] > source[:, 1]
domain = nd.concat(nd.zeros(64), nd.ones(64), dim=0)
extractor = nn.Dense(10, activation="tanh")
classifier = nn.Dense(1)
critic = nn.Dense(1)
params = gluon.ParameterDict()
for block in (extractor, classifier, critic):
    params.update(block.collect_params())
params.initialize(mx.init.Xavier())
trainer = gluon.Trainer(params, "sgd", {"learning_rate": 0.2, "momentum": 0.5})
bce = gluon.loss.SigmoidBCELoss()
for step in range(80):
    strength = 2 / (1 + math.exp(-step / 15)) - 1
    with autograd.record():
        h = extractor(nd.concat(source, shifted, dim=0))
        loss = bce(classifier(h[:64]), label).mean() + bce(critic(Reverse(strength)(h)), domain).mean()
    loss.backward()
    trainer.step(1)

checksum = sum(float(abs(p.data().asnumpy()).sum()) for m in (extractor, classifier, critic) for p in m.collect_params().values())
print(f"final loss {loss.asscalar():.6f} checksum {checksum:.6f}")
