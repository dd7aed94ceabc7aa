import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class Mixture(nn.HybridBlock):
    def __init__(self, k, **kwargs):
        super().__init__(**kwargs)
        self.k = k
        self.router = nn.Dense(k)
        self.experts = nn.Dense(k)

    def hybrid_forward(self, F, x):
        logits = self.router(x)
        share = F.one_hot(F.argmax(logits, axis=1), self.k)
        return F.sum(share * self.experts(x), axis=1)


mx.random.seed(64)
x = nd.random.normal(shape=(200, 4))
y = nd.where(x[:, 0] > 0, 2 * x[:, 1], -x[:, 2]) + x[:, 3]
net = Mixture(3)
net.initialize(mx.init.Xavier())
net.hybridize()
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.05})
for step in range(80):
    with autograd.record():
        loss = nd.square(net(x) - y)
    loss.backward()
    trainer.step(len(x))

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
