import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class VQAutoencoder(nn.HybridBlock):
    def __init__(self, codes, dim, **kwargs):
        super().__init__(**kwargs)
        with self.name_scope():
            self.encode = nn.Dense(dim)
            self.decode = nn.Dense(8)
            self.codebook = self.params.get("codebook", shape=(codes, dim), init=mx.init.Normal(0.7))

    def hybrid_forward(self, F, x, codebook):
        z = self.encode(x)
        gaps = F.broadcast_sub(z.expand_dims(1), codebook.expand_dims(0))
        q = F.take(codebook, F.argmin(F.square(gaps).sum(axis=2), axis=1))
        rebuilt = self.decode(z + F.stop_gradient(q - z))
        fit = F.square(q - F.stop_gradient(z)).mean(axis=1)
        commit = F.square(z - F.stop_gradient(q)).mean(axis=1)
        return F.square(rebuilt - x).mean(axis=1) + fit + 0.25 * commit


mx.random.seed(67)
data = nd.random.normal(shape=(5, 8)).take(nd.arange(100) % 5) + 0.1 * nd.random.normal(shape=(100, 8))
net = VQAutoencoder(10, 3)
net.initialize(mx.init.Xavier())
net.hybridize()
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.02})
for step in range(100):
    with autograd.record():
        loss = net(data)
    loss.backward()
    trainer.step(100)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
