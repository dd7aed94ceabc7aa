import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class TwoTower(gluon.Block):
    def __init__(self, n_users, n_items, dim):
        super().__init__()
        self.users = nn.Embedding(n_users, dim)
        self.items = nn.Embedding(n_items, dim)
        self.user_tower = nn.Dense(dim, in_units=dim, activation="tanh")
        self.item_tower = nn.Dense(dim, in_units=dim, activation="tanh")

    def forward(self, u, i):
        left = self.user_tower(self.users(u))
        right = self.user_tower(self.items(i))
        return (left * right).sum(axis=1)


mx.random.seed(53)
rng = np.random.RandomState(53)
ratings = rng.randn(15, 2) @ rng.randn(2, 12)
net = TwoTower(15, 12, 8)
net.initialize(mx.init.Normal(0.3))
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.02})
l2 = gluon.loss.L2Loss()
for it in range(80):
    u, i = rng.randint(15, size=64), rng.randint(12, size=64)
    with autograd.record():
        loss = l2(net(nd.array(u), nd.array(i)), nd.array(ratings[u, i]))
    loss.backward()
    trainer.step(64)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
