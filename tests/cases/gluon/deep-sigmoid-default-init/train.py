import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

mx.random.seed(49)
X = nd.random.normal(shape=(128, 6))
y = X[:, 0] + X[:, 1] > 0
net = nn.Sequential()
for _ in range(12):
    net.add(nn.Dense(16, activation="sigmoid"))
net.add(nn.Dense(2))
net.initialize()
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
ce = gluon.loss.SoftmaxCrossEntropyLoss()
for epoch in range(60):
    with autograd.record():
        loss = ce(net(X), y)
    loss.backward()
    trainer.step(X.shape[0])

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
