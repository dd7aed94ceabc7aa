import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class Calibrated(nn.HybridBlock):
    def __init__(self, width):
        super().__init__()
        self.gain = self.params.get("gain", shape=(1, width), init="ones", dtype="float16")
        self.out = nn.Dense(1, in_units=width)

    def hybrid_forward(self, F, x, gain):
        return self.out(F.broadcast_mul(x, gain.astype("float32")))


mx.random.seed(11)
x = nd.random.normal(shape=(256, 6), scale=3)
y = nd.dot(x, nd.array([0.3, -0.2, 0.25, 0.2, -0.3, 0.15]))
net = Calibrated(6)
net.initialize(mx.init.Normal(0.05))
net.hybridize()
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-4})
l2 = gluon.loss.L2Loss()
for step in range(350):
    with autograd.record():
        loss = l2(net(x), y)
    loss.backward()
    trainer.step(256)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
