import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


def q_network():
    model = nn.HybridSequential()
    model.add(nn.Dense(24, in_units=6, activation="relu"), nn.Dense(2, in_units=24))
    model.initialize(mx.init.Xavier())
    model.hybridize()
    return model


mx.random.seed(18)
rng = np.random.RandomState(18)
online = q_network()
target = q_network()
trainer = gluon.Trainer(online.collect_params(), "adam", {"learning_rate": 0.01})
huber = gluon.loss.HuberLoss()
for step in range(150):
    if step % 15 == 0:
        for t, o in zip(target.collect_params().values(), online.collect_params().values()):
            t.set_data(o.data())
    s, a = rng.randint(5, size=32), rng.randint(2, size=32)
    s2 = np.clip(s + 2 * a - 1, 0, 5)
    state, following = nd.one_hot(nd.array(s), 6), nd.one_hot(nd.array(s2), 6)
    done = nd.array(s2 == 5)
    with autograd.record():
        with autograd.pause():
            best = online(following).argmax(axis=1)
            wanted = done + 0.9 * (1 - done) * nd.pick(target(following), best)
        loss = huber(nd.pick(online(state), nd.array(a)), wanted)
    loss.backward()
    trainer.step(32)

checksum = sum(float(abs(p.data().asnumpy()).sum()) for m in (online, target) for p in m.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
