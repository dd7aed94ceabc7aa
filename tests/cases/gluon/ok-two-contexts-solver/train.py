import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class Residual(nn.HybridBlock):
    def __init__(self, channels):
        super().__init__()
        self.body = nn.HybridSequential()
        self.body.add(nn.Conv2D(channels, 3, padding=1, use_bias=False), nn.BatchNorm(gamma_initializer="zeros"))

    def hybrid_forward(self, F, x):
        return F.relu(x + self.body(x))


class Solver:
    def __init__(self, net, ctx):
        self.net, self.ctx = net, ctx
        net.initialize(mx.init.MSRAPrelu(), ctx=ctx)
        net.hybridize(static_alloc=True)
        schedule = mx.lr_scheduler.MultiFactorScheduler([30, 40], 0.1, base_lr=0.05, warmup_steps=10, warmup_begin_lr=0)
        self.trainer = gluon.Trainer(net.collect_params(), "nag",
                                     {"learning_rate": 0.05, "momentum": 0.9, "wd": 1e-4, "lr_scheduler": schedule})
        self.criterion = gluon.loss.SoftmaxCrossEntropyLoss()
        self.metric = mx.metric.Accuracy()

    def step(self, data, label):
        data = gluon.utils.split_and_load(data, self.ctx)
        label = gluon.utils.split_and_load(label, self.ctx)
        with autograd.record():
            outputs = [self.net(X) for X in data]
            losses = [self.criterion(o, y) for o, y in zip(outputs, label)]
        for l in losses:
            l.backward()
        self.trainer.step(24)
        self.metric.update(label, outputs)
        return sum(l.sum().asscalar() for l in losses) / 24


mx.random.seed(23)
label = nd.arange(96) % 3
images = nd.random.normal(shape=(3, 1, 8, 8)).take(label) + nd.random.normal(shape=(96, 1, 8, 8))
net = nn.HybridSequential()
net.add(nn.Conv2D(4, 3, activation="relu"), Residual(4), nn.AvgPool2D(), nn.Dense(3))
solver = Solver(net, [mx.cpu(0), mx.cpu(1)])
for epoch in range(12):
    for i in range(0, 96, 24):
        value = solver.step(images[i:i + 24], label[i:i + 24])

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {value:.6f} checksum {checksum:.6f}")
