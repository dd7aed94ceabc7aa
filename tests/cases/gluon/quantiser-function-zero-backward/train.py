import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class Quantise(autograd.Function):
    def forward(self, x):
        self.save_for_backward(x)
        return nd.round(nd.clip(x, -1, 1) * 7) / 7

    def backward(self, dy):
        x, = self.saved_tensors
        return dy * ((x > 1) * (x < -1))


class QNet(gluon.Block):
    def __init__(self):
        super().__init__()
        self.inp = nn.Dense(20)
        self.out = nn.Dense(3)

    def forward(self, x):
        return self.out(Quantise()(self.inp(x)))


mx.random.seed(71)
x = nd.random.normal(shape=(150, 9))
y = x[:, :3].argmax(axis=1)
net = QNet()
net.initialize(mx.init.Xavier())
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.3})
ce = gluon.loss.SoftmaxCrossEntropyLoss()
for step in range(60):
    with autograd.record():
        loss = ce(net(x), y)
    loss.backward()
    trainer.step(150)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
