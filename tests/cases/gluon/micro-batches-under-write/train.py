import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

mx.random.seed(75)
templates = nd.random.normal(shape=(3, 1, 8, 8))
net = nn.HybridSequential()
net.add(nn.Conv2D(4, 3, activation="relu"), nn.AvgPool2D(), nn.Dropout(0.1), nn.Dense(3))
net.initialize(mx.init.Xavier())
net.hybridize(static_alloc=True)
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.02})
criterion = gluon.loss.SoftmaxCrossEntropyLoss()

for update in range(40):
    labels = nd.random.randint(0, 3, shape=32).astype("float32")
    images = templates.take(labels) + nd.random.normal(shape=(32, 1, 8, 8))
    for part, target in zip(gluon.utils.split_data(images, 4), gluon.utils.split_data(labels, 4)):
        with autograd.record():
            loss = criterion(net(part), target)
        loss.backward()
    trainer.step(len(images))

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
