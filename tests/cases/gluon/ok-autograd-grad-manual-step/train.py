import mxnet as mx
from mxnet import autograd, nd
from mxnet.gluon import nn

mx.random.seed(33)
grid = nd.linspace(-2, 2, 40).reshape(-1, 1)
net = nn.Sequential()
net.add(nn.Dense(16, in_units=1, activation="tanh"), nn.Dense(1, in_units=16))
net.initialize(mx.init.Normal(0.5))
weights = [p.data() for p in net.collect_params().values()]
history = [nd.zeros_like(w) for w in weights]
for step in range(120):
    with autograd.record():
        loss = nd.square(net(grid) - nd.sin(2 * grid) - 0.5).mean()
    for w, h, g in zip(weights, history, autograd.grad(loss, weights)):
        h += g * g
        w -= 0.1 * g / nd.sqrt(h + 1e-8)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
