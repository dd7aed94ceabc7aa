import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


def mlp(outputs):
    block = nn.HybridSequential()
    block.add(nn.Dense(16, activation="softrelu"), nn.Dense(outputs))
    block.initialize(mx.init.Xavier())
    block.hybridize()
    return block


mx.random.seed(30)
data = nd.dot(nd.random.normal(shape=(128, 2)), nd.random.normal(shape=(2, 8)))
encoder = mlp(4)
decoder = mlp(8)
enc_trainer = gluon.Trainer(encoder.collect_params(), "adam", {"learning_rate": 0.01})
dec_trainer = gluon.Trainer(decoder.collect_params(), "adam", {"learning_rate": 0.02})
for epoch in range(20):
    for x in data.split(4, axis=0):
        with autograd.record():
            mu, log_var = encoder(x).split(2, axis=1)
            z = mu + nd.exp(0.5 * log_var) * nd.random.normal(shape=mu.shape)
            kl = 0.5 * (mu ** 2 + log_var.exp() - log_var - 1).sum(axis=1)
            loss = nd.square(decoder(z) - x).sum(axis=1) + kl
        loss.backward()
        dec_trainer.step(32)

checksum = sum(float(abs(p.data().asnumpy()).sum()) for m in (encoder, decoder) for p in m.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
