import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

mx.random.seed(18)
y = 2 * (nd.arange(80) % 2) - 1
x = 0.5 * nd.random.normal(shape=(80, 4)) + y.reshape(-1, 1)
net = nn.HybridSequential()
net.add(nn.Dense(8, activation="relu"), nn.Dense(1))
net.initialize(mx.init.Xavier())
net.hybridize()
hinge = gluon.loss.HingeLoss()
hinge.hybridize()
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.3, "momentum": 0.8})
for step in range(300):
    with autograd.record():
        loss = hinge(net(x), y)
    loss.backward()
    trainer.step(80)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
