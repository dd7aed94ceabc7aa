import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class Solver(object):
    def __init__(self, net, ctx, accumulate):
        self.net, self.ctx, self.accumulate = net, ctx, accumulate
        net.initialize(mx.init.Xavier(), ctx=ctx)
        self.params = net.collect_params()
        self.params.setattr("grad_req", "add")
        self.criterion = gluon.loss.HuberLoss()
        self.optimizer = gluon.Trainer(self.params, "sgd", {"learning_rate": 0.1, "momentum": 0.9}, kvstore="local")

    def training(self, loader):
        total = 0.0
        for i, (data, target) in enumerate(loader):
            self.params.zero_grad()
            data = gluon.utils.split_and_load(data, self.ctx)
            target = gluon.utils.split_and_load(target, self.ctx)
            with autograd.record():
                losses = [self.criterion(self.net(d), t) for d, t in zip(data, target)]
                autograd.backward(losses)
            if (i + 1) % self.accumulate == 0:
                self.optimizer.step(16 * self.accumulate)
            total += sum(l.mean().asscalar() for l in losses) / len(losses)
        return total / len(loader)


mx.random.seed(48)
x = nd.random.normal(shape=(144, 5))
loader = gluon.data.DataLoader(gluon.data.ArrayDataset(x, x[:, 0] - nd.relu(x[:, 1])), batch_size=16)
net = nn.HybridSequential()
net.add(nn.Dense(12, in_units=5, activation="relu"), nn.Dense(1, in_units=12))
solver = Solver(net, [mx.cpu(0), mx.cpu(1)], accumulate=3)
for epoch in range(10):
    train_loss = solver.training(loader)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {train_loss:.6f} checksum {checksum:.6f}")
