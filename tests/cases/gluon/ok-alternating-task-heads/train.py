import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class MultiTask(gluon.Block):
    def __init__(self, tasks):
        super().__init__()
        self.shared = nn.Dense(16, in_units=5, activation="tanh")
        self.heads = []
        for _ in range(tasks):
            head = nn.Dense(1, in_units=16)
            self.register_child(head)
            self.heads.append(head)

    def forward(self, x, task):
        return self.heads[task](self.shared(x))


mx.random.seed(57)
truth = nd.random.normal(shape=(3, 5))
net = MultiTask(3)
net.initialize(mx.init.Xavier())
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.02})
l2 = gluon.loss.L2Loss()
for step in range(240):
    task = 2 if step % 45 == 44 else step % 2
    x = nd.random.normal(shape=(24, 5))
    y = nd.dot(x, truth[task])
    with autograd.record():
        loss = l2(net(x, task), y)
    loss.backward()
    trainer.step(24, ignore_stale_grad=True)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
