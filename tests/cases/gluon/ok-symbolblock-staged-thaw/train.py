import os
import tempfile

import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

mx.random.seed(84)
x = nd.random.normal(shape=(128, 8))
y = nd.dot(nd.tanh(x), nd.random.normal(shape=(8, 4))).argmax(axis=1)
ce = gluon.loss.SoftmaxCrossEntropyLoss()

source = nn.HybridSequential(prefix="base_")
with source.name_scope():
    source.add(nn.Dense(16, activation="relu"), nn.Dense(12, activation="tanh"))
source.initialize(mx.init.Xavier())
source.hybridize()
source(x)
with tempfile.TemporaryDirectory() as folder:
    stem = os.path.join(folder, "base")
    source.export(stem)
    backbone = gluon.SymbolBlock.imports(stem + "-symbol.json", ["data"], stem + "-0000.params")

head = nn.Dense(4)
head.initialize(mx.init.Xavier())
net = nn.HybridSequential()
net.add(backbone, head)
backbone.collect_params().setattr("grad_req", "null")
trainer = gluon.Trainer(head.collect_params(), "adam", {"learning_rate": 0.02})
for epoch in range(16):
    if epoch == 3:
        backbone.collect_params().setattr("grad_req", "write")
        backbone.collect_params().setattr("lr_mult", 0.1)
        trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1, "momentum": 0.9})
    for i in range(0, 128, 32):
        with autograd.record():
            loss = ce(net(x[i:i + 32]), y[i:i + 32])
        loss.backward()
        trainer.step(32)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
