import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

mx.random.seed(91)
ctx = [mx.cpu(0), mx.cpu(1)]
tokens = nd.random.randint(0, 16, shape=(160, 5)).astype("float32")
labels = tokens[:, 0] > 7
net = nn.HybridSequential()
net.add(nn.Embedding(16, 6), nn.LayerNorm(), nn.Dense(12), nn.GELU(), nn.Dense(2))
net.initialize(mx.init.Normal(0.1), ctx=ctx)
net.hybridize(static_alloc=True)
params = list(net.collect_params().values())
for p in params:
    p.grad_req = "add"
trainer = gluon.Trainer(params, "adam", {"learning_rate": 0.01}, update_on_kvstore=False)
ce = gluon.loss.SoftmaxCELoss()
accumulate = 4
for epoch in range(8):
    for batch_id in range(10):
        rows = slice(16 * batch_id, 16 * batch_id + 16)
        for X, y in zip(gluon.utils.split_and_load(tokens[rows], ctx), gluon.utils.split_and_load(labels[rows], ctx)):
            with autograd.record():
                loss = ce(net(X), y).mean()
            loss.backward()
        if (batch_id + 1) % accumulate == 0 or batch_id == 9:
            trainer.allreduce_grads()
            for c in ctx:
                gluon.utils.clip_global_norm([p.grad(c) for p in params], 1.0)
            trainer.update(1)
            net.collect_params().zero_grad()

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
