import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


def orthogonality(layer):
    w = layer.weight.data().asnumpy()
    gram = w @ w.T - np.eye(len(w))
    return nd.array([np.square(gram).sum()])


mx.random.seed(70)
data = nd.dot(nd.random.normal(shape=(160, 3)), nd.random.normal(shape=(3, 10)))
net = nn.HybridSequential()
net.add(nn.Dense(3, in_units=10), nn.Dense(10, in_units=3))
net.initialize(mx.init.Xavier())
net.hybridize()
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.03})
for epoch in range(20):
    for batch in data.split(4, axis=0):
        with autograd.record():
            reconstruction = nd.square(net(batch) - batch).mean()
            penalty = orthogonality(net[0])
            loss = reconstruction + 0.1 * penalty
        loss.backward()
        trainer.step(1)
print(f"penalty {penalty.asscalar():.4f}")

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
