import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


def anneal(step):
    return max(0.0, 2.0 - 0.25 * (step // 50) - 0.25)


mx.random.seed(24)
centres = nd.random.normal(shape=(4, 6))
net = nn.HybridSequential()
net.add(nn.Dense(12, activation="tanh"), nn.Dense(4))
net.initialize(mx.init.Xavier())
net.hybridize()
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.05})
for step in range(420):
    label = nd.random.randint(0, 4, shape=24).astype("float32")
    data = centres.take(label) + nd.random.normal(shape=(24, 6))
    temperature = anneal(step)
    with autograd.record():
        logits = net(data)
        scaled = logits / temperature
        loss = -nd.pick(nd.log_softmax(scaled), label)
    loss.backward()
    trainer.step(24)
    if step % 100 == 0:
        print(step, loss.mean().asscalar())

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
