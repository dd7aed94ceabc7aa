import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class SmallVGG(nn.HybridBlock):
    def __init__(self, classes):
        super().__init__()
        self.features = nn.HybridSequential()
        self.features.add(nn.Conv2D(4, 3, activation="relu"), nn.Conv2D(8, 3, activation="relu"), nn.MaxPool2D())
        self.output = nn.Dense(classes)

    def hybrid_forward(self, F, x):
        return self.output(self.features(x))


mx.random.seed(58)
label = nd.arange(80) % 4
data = nd.random.normal(shape=(4, 2, 10, 10))[label] + 0.5 * nd.random.normal(shape=(80, 2, 10, 10))
net = SmallVGG(4)
net.initialize(mx.init.Xavier(magnitude=2))
net.features.grad_req = "null"
net.hybridize(static_alloc=True, static_shape=True)
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01})
L = gluon.loss.SoftmaxCrossEntropyLoss()
for epoch in range(10):
    for xb, yb in zip(data.split(4, axis=0), label.split(4, axis=0)):
        with autograd.record():
            loss = L(net(xb), yb)
        loss.backward()
        trainer.step(20)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
