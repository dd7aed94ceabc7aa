import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

mx.random.seed(41)
x = nd.random.normal(shape=(120, 5))
y = nd.tanh(x[:, 0] + x[:, 1]) - x[:, 2]
net = nn.Sequential()
net.add(nn.Dense(12, in_units=5, activation="tanh"), nn.Dense(1, in_units=12))
net.initialize(mx.init.Xavier())
velocity = {name: nd.zeros(p.shape) for name, p in net.collect_params().items()}
l2 = gluon.loss.L2Loss()
for epoch in range(15):
    for i in range(0, 120, 30):
        with autograd.record():
            loss = l2(net(x[i:i + 30]), y[i:i + 30]).mean()
        loss.backward()
        for name, p in net.collect_params().items():
            velocity[name] = 0.9 * velocity[name] + p.grad()
            p.set_data(p.data() - 0.03 * velocity[name])

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
