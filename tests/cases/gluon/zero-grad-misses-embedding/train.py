import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class ClickModel(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30, 6)
        self.mlp = nn.HybridSequential()
        self.mlp.add(nn.Dense(12, activation="tanh"), nn.Dense(1))

    def hybrid_forward(self, F, ids):
        return self.mlp(self.table(ids))


mx.random.seed(62)
effect = nd.random.normal(shape=30)
net = ClickModel()
net.initialize(mx.init.Xavier())
net.hybridize()
for p in net.collect_params().values():
    p.grad_req = "add"
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.5})
bce = gluon.loss.SigmoidBCELoss()
for batch_id in range(1, 141):
    ids = nd.random.randint(0, 30, shape=(32, 3)).astype("float32")
    clicked = effect.take(ids).sum(axis=1) > 0
    with autograd.record():
        loss = bce(net(ids), clicked)
    loss.backward()
    if batch_id % 2 == 0:
        trainer.step(64)
        net.mlp.collect_params().zero_grad()

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
