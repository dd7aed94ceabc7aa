import os
import tempfile

import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


def make_trainer():
    return gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01})


mx.random.seed(43)
x = nd.random.normal(shape=(160, 6))
y = x[:, 0] * x[:, 1] + x[:, 2] + 0.3 * nd.random.normal(shape=160)
net = nn.HybridSequential()
net.add(nn.Dense(24, activation="relu"), nn.Dense(1))
net.initialize(mx.init.Xavier())
net.hybridize()
trainer = make_trainer()
l1 = gluon.loss.L1Loss()
best, kept = float("inf"), {}
with tempfile.TemporaryDirectory() as folder:
    for epoch in range(30):
        for i in range(0, 120, 40):
            with autograd.record():
                loss = l1(net(x[i:i + 40]), y[i:i + 40])
            loss.backward()
            trainer.step(40)
        score = l1(net(x[120:]), y[120:]).mean().asscalar()
        if score < best:
            best, kept = score, {k: p.data().copy() for k, p in net.collect_params().items()}
        if epoch in (9, 19):
            net.save_parameters(os.path.join(folder, "net.params"))
            trainer.save_states(os.path.join(folder, "net.states"))
            net.load_parameters(os.path.join(folder, "net.params"))
            trainer = make_trainer()
            trainer.load_states(os.path.join(folder, "net.states"))
for k, p in net.collect_params().items():
    p.set_data(kept[k])

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {best:.6f} checksum {checksum:.6f}")
