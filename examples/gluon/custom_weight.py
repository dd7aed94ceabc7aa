"""A custom block whose weight is a Symbol, and so no Parameter. `--fixed` mends it."""

import sys

import mxnet as mx
from mxnet import autograd, gluon, nd


class Projection(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.kernel = mx.sym.random_uniform(-1, 1, shape=(4, 8))

    def hybrid_forward(self, F, x):
        return F.dot(x, self.kernel)


class FixedProjection(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.kernel = self.params.get("kernel", shape=(4, 8), init=mx.init.Uniform(1))

    def hybrid_forward(self, F, x, kernel):
        return F.dot(x, kernel)


mx.random.seed(0)
x = nd.random.normal(shape=(64, 4))
net = gluon.nn.HybridSequential()
net.add(FixedProjection() if "--fixed" in sys.argv else Projection(), gluon.nn.Dense(1))
net.initialize()
net.hybridize()
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.05})
for _ in range(40):
    with autograd.record():
        loss = (net(x) - x[:, :1]).square()
    loss.backward()
    trainer.step(64)
print(f"loss {loss.mean().asscalar():.2f}")
