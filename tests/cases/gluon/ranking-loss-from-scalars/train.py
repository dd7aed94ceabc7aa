import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


def listwise_loss(scores, relevance):
    per_query = []
    for s, r in zip(scores, relevance):
        per_query.append((-nd.softmax(r) * nd.log_softmax(s)).mean().asscalar())
    return nd.array(per_query)


mx.random.seed(86)
docs = nd.random.normal(shape=(24, 6, 5))
relevance = 2 * docs[:, :, 0] - docs[:, :, 3]
net = nn.HybridSequential()
net.add(nn.Dense(12, activation="tanh", flatten=False), nn.Dense(1, flatten=False, use_bias=False))
net.initialize(mx.init.Xavier())
net.hybridize()
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.02})
for epoch in range(8):
    for q in range(0, 24, 4):
        with autograd.record():
            loss = listwise_loss(net(docs[q:q + 4]).squeeze(axis=2), relevance[q:q + 4])
        loss.backward()
        trainer.step(4)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
