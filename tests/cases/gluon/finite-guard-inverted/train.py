import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


def all_finite(params):
    return all(np.isfinite(p.grad().asnumpy()).all() for p in params.values())


mx.random.seed(88)
x = nd.random.normal(shape=(160, 4))
counts = nd.random.poisson(nd.exp(0.6 * x[:, 0] + 0.5))
net = nn.HybridSequential()
net.add(nn.Dense(10, activation="tanh"), nn.Dense(1))
net.initialize(mx.init.Xavier())
params = net.collect_params()
trainer = gluon.Trainer(params, "rmsprop", {"learning_rate": 0.01})
nll = gluon.loss.PoissonNLLLoss()
for epoch in range(15):
    for i in range(0, 160, 40):
        with autograd.record():
            loss = nll(net(x[i:i + 40]), counts[i:i + 40])
        loss.backward()
        if not all_finite(params):
            trainer.step(1)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
