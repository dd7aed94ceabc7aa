import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

mx.random.seed(3)
x = nd.random.normal(shape=(160, 10))
y = x[:, :3].argmax(axis=1)
net = nn.Sequential()
net.add(nn.Dense(24, in_units=10, activation="relu"), nn.Dense(3, in_units=24))
net.initialize(mx.init.Xavier())
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1, "momentum": 0.9})
ce = gluon.loss.SoftmaxCrossEntropyLoss()
weights = net.collect_params(".*weight")
masks = {name: nd.ones(p.shape) for name, p in weights.items()}
for epoch in range(24):
    if epoch in (6, 12):
        for name, p in weights.items():
            size = p.data().abs()
            masks[name] = size > float(np.percentile(size.asnumpy(), 5 * epoch))
    for i in range(0, 160, 40):
        with autograd.record():
            loss = ce(net(x[i:i + 40]), y[i:i + 40])
        loss.backward()
        trainer.step(40)
        for name, p in weights.items():
            w = p.data() * masks[name]
            p.set_data(w / nd.maximum(w.norm(axis=1, keepdims=True) / 2, 1))

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
