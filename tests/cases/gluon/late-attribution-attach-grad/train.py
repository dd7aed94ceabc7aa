import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

mx.random.seed(89)
trunk = nn.Sequential()
trunk.add(nn.Dense(16, activation="tanh"), nn.Dense(8, activation="tanh"))
head = nn.Dense(1)
params = trunk.collect_params()
params.update(head.collect_params())
params.initialize(mx.init.Xavier())
trainer = gluon.Trainer(params, "sgd", {"learning_rate": 0.1})
l2 = gluon.loss.L2Loss()

explain_from = 300
importance = nd.zeros(8)
for step in range(480):
    x = nd.random.normal(shape=(32, 4))
    y = nd.sin(x[:, 0]) + x[:, 1] * x[:, 2]
    with autograd.record():
        features = trunk(x)
        if step >= explain_from:
            features.attach_grad()
        loss = l2(head(features), y)
    loss.backward()
    if step >= explain_from:
        importance += features.grad.abs().mean(axis=0)
    trainer.step(32, ignore_stale_grad=True)
print("most important feature", int(importance.argmax(axis=0).asscalar()))

checksum = sum(float(abs(p.data().asnumpy()).sum()) for m in (trunk, head) for p in m.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
