import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class SEUnit(nn.HybridBlock):
    def __init__(self, channels, **kwargs):
        super().__init__(**kwargs)
        with self.name_scope():
            self.conv = nn.Conv2D(channels, 3, padding=1, use_bias=False)
            self.bn = nn.BatchNorm()
            self.squeeze = nn.Dense(4, in_units=channels, activation="tanh")
            self.excite = nn.Dense(channels, in_units=4, activation="sigmoid")

    def hybrid_forward(self, F, x):
        out = self.bn(self.conv(x))
        gate = self.excite(self.squeeze(F.mean(x, axis=(2, 3)))).reshape((0, 0, 1, 1))
        F.broadcast_mul(out, gate)
        return F.relu(out + x)


mx.random.seed(55)
labels = nd.arange(96) % 3
images = nd.take(nd.random.normal(shape=(3, 1, 8, 8)), labels) + nd.random.normal(shape=(96, 1, 8, 8))
net = nn.HybridSequential()
net.add(nn.Conv2D(6, 3, activation="relu"), SEUnit(6), nn.MaxPool2D(), nn.Dense(3))
net.initialize(mx.init.MSRAPrelu())
net(images[:2])
net.hybridize()
criterion = gluon.loss.SoftmaxCrossEntropyLoss()
trainer = gluon.Trainer(net.collect_params(), "nag", {"learning_rate": 0.02, "momentum": 0.9})
for epoch in range(12):
    for i in range(0, 96, 24):
        with autograd.record():
            loss = criterion(net(images[i:i + 24]), labels[i:i + 24])
        loss.backward()
        trainer.step(24, ignore_stale_grad=True)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
