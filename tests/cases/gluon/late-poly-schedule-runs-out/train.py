import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

mx.random.seed(80)
n, batch_size, eval_batch_size, epochs = 240, 8, 24, 20
x = nd.random.uniform(-2, 2, shape=(n, 3))
y = nd.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2]
net = nn.HybridSequential()
net.add(nn.Dense(24, activation="tanh"), nn.Dense(1))
net.initialize(mx.init.Xavier())
net.hybridize()
schedule = mx.lr_scheduler.PolyScheduler(max_update=epochs * (n // eval_batch_size), base_lr=0.03, pwr=1)
optimizer = mx.optimizer.SGD(learning_rate=0.03, momentum=0.9, lr_scheduler=schedule)
trainer = gluon.Trainer(net.collect_params(), optimizer)
l2 = gluon.loss.L2Loss()
for epoch in range(epochs):
    for i in range(0, n, batch_size):
        with autograd.record():
            loss = l2(net(x[i:i + batch_size]), y[i:i + batch_size])
        loss.backward()
        trainer.step(batch_size)
    error = l2(net(x[:eval_batch_size]), y[:eval_batch_size]).mean().asscalar()
    print(f"epoch {epoch} error {error:.4f}")

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {error:.6f} checksum {checksum:.6f}")
