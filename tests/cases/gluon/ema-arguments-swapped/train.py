import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


def build():
    model = nn.HybridSequential()
    model.add(nn.Dense(16, in_units=6, activation="relu"), nn.Dense(2, in_units=16))
    model.initialize(mx.init.Xavier())
    model.hybridize()
    return model


def update_average(target, source):
    decay = 0.9 if step >= ema_start else 0.0
    for dst, src in zip(target.collect_params().values(), source.collect_params().values()):
        dst.set_data(decay * dst.data() + (1 - decay) * src.data())


mx.random.seed(1)
x = nd.random.normal(shape=(128, 6))
y = x[:, 0] > x[:, 4]
net = build()
averaged = build()
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.3})
ce = gluon.loss.SoftmaxCrossEntropyLoss()
ema_start = 100
for step in range(70):
    with autograd.record():
        loss = ce(net(x), y)
    loss.backward()
    trainer.step(128)
    update_average(net, averaged)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
