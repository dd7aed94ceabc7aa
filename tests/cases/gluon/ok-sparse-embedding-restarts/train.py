import math

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class Factoriser(nn.HybridBlock):
    def __init__(self, users, items, k):
        super().__init__()
        with self.name_scope():
            self.P = nn.Embedding(users, k, sparse_grad=True)
            self.Q = nn.Embedding(items, k, sparse_grad=True)
            self.offset = self.params.get_constant("offset", nd.array([3.0]))

    def hybrid_forward(self, F, user, item, offset):
        return F.broadcast_add(F.sum(self.P(user) * self.Q(item), axis=1), offset)


mx.random.seed(9)
rng = np.random.RandomState(9)
table = 3 + rng.randn(60, 2) @ rng.randn(2, 40)
net = Factoriser(60, 40, 4)
net.initialize(mx.init.Normal(0.2))
net.hybridize()
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.05})
l2 = gluon.loss.L2Loss()
for step in range(400):
    trainer.set_learning_rate(0.025 * (1 + math.cos(math.pi * (step % 100) / 99)))
    user, item = rng.randint(60, size=32), rng.randint(40, size=32)
    with autograd.record():
        loss = l2(net(nd.array(user), nd.array(item)), nd.array(table[user, item]))
    loss.backward()
    trainer.step(32)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
