import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

mx.random.seed(57)
x = nd.random.normal(shape=(140, 10))
y = x[:, 0] - x[:, 1] + nd.random.normal(shape=140)
x_train, y_train, x_val, y_val = x[:40], y[:40], x[40:], y[40:]
net = nn.Sequential()
net.add(nn.Dense(32, activation="relu"), nn.Dense(1))
net.initialize(mx.init.Xavier())
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01})
l2 = gluon.loss.L2Loss()

best_score, best_weights = float("inf"), None
for epoch in range(80):
    with autograd.record():
        loss = l2(net(x_train), y_train)
    loss.backward()
    trainer.step(40)
    score = l2(net(x_val), y_val).mean().asscalar()
    if score < best_score:
        best_score = score
        best_weights = {name: p.data().detach() for name, p in net.collect_params().items()}

for name, p in net.collect_params().items():
    p.set_data(best_weights[name])
loss = l2(net(x_val), y_val)
print(f"best validation loss {best_score:.6f}")

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
