import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


def train_batch(net, X, y, trainer, devices):
    X_shards = gluon.utils.split_and_load(X, devices)
    y_shards = gluon.utils.split_and_load(y, devices)
    with autograd.record():
        losses = [criterion(net(a), b) for a, b in zip(X_shards, y_shards)]
    for l in losses:
        l.sum().backward()
    trainer.step(X.shape[0])
    return sum(l.sum().asscalar() for l in losses) / X.shape[0]


mx.random.seed(14)
devices = [mx.cpu(0), mx.cpu(1)]
features = nd.random.normal(shape=(128, 6))
labels = features[:, :3].argmax(axis=1)
net = nn.HybridSequential()
net.add(nn.Dense(16, activation="relu"), nn.Dense(3))
net.initialize(mx.init.Xavier(), ctx=devices)
criterion = gluon.loss.SoftmaxCrossEntropyLoss()
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.3})
for epoch in range(10):
    for i in range(0, 128, 32):
        value = train_batch(net, features[i:i + 32], labels[i:i + 32], trainer, devices)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {value:.6f} checksum {checksum:.6f}")
