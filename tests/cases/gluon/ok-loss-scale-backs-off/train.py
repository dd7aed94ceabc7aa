import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

mx.random.seed(64)
x = nd.random.normal(shape=(64, 6))
y = 3 * x[:, 0] - 2 * x[:, 1]
net = nn.HybridSequential()
net.add(nn.Dense(12, activation="tanh"), nn.Dense(1))
net.initialize(mx.init.Xavier())
params = net.collect_params()
trainer = gluon.Trainer(params, "sgd", {"learning_rate": 0.05})
l2 = gluon.loss.L2Loss()
scale = 2.0 ** 18
for step in range(80):
    with autograd.record():
        prediction = net(x).astype("float16").astype("float32")
        loss = l2(prediction, y)
        scaled = loss * scale
    scaled.backward()
    if all(np.isfinite(p.grad().asnumpy()).all() for p in params.values()):
        trainer.step(64 * scale)
    else:
        scale /= 2
        print(f"step {step}: scale is now {scale}")

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
