import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class Classifier(nn.HybridBlock):
    def __init__(self, classes=10):
        super().__init__()
        self.features = nn.HybridSequential()
        self.features.add(nn.Dense(20, in_units=7, activation="relu"), nn.Dense(12, in_units=20, activation="tanh"))
        self.output = nn.Dense(classes, in_units=12)

    def hybrid_forward(self, F, x):
        return self.output(self.features(x))


mx.random.seed(37)
x = nd.random.normal(shape=(120, 7))
y = x[:, 2:5].argmax(axis=1)
net = Classifier()
net.initialize(mx.init.Xavier())
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01})

net.output = nn.Dense(3, in_units=12)
net.output.initialize(mx.init.Xavier())
net.hybridize()
ce = gluon.loss.SoftmaxCrossEntropyLoss()
for epoch in range(15):
    for i in range(0, 120, 30):
        with autograd.record():
            loss = ce(net(x[i:i + 30]), y[i:i + 30])
        loss.backward()
        trainer.step(30, ignore_stale_grad=True)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
