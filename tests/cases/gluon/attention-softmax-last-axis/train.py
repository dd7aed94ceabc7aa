import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class AttentiveClassifier(nn.HybridBlock):
    def __init__(self, vocab, **kwargs):
        super().__init__(**kwargs)
        with self.name_scope():
            self.embed = nn.Embedding(vocab, 8)
            self.proj = nn.Dense(8, activation="tanh", flatten=False)
            self.score = nn.Dense(1, use_bias=False, flatten=False)
            self.classify = nn.Dense(2)

    def hybrid_forward(self, F, tokens):
        h = self.embed(tokens)
        scores = self.score(self.proj(h))
        weights = F.softmax(scores)
        return self.classify(F.batch_dot(weights, h, transpose_a=True))


mx.random.seed(44)
tokens = nd.random.randint(0, 15, shape=(160, 7)).astype("float32")
labels = (tokens < 1).max(axis=1)
net = AttentiveClassifier(15)
net.initialize(mx.init.Xavier())
net.hybridize(static_alloc=True)
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.02})
ce = gluon.loss.SoftmaxCrossEntropyLoss()
for epoch in range(12):
    for i in range(0, 160, 40):
        with autograd.record():
            loss = ce(net(tokens[i:i + 40]), labels[i:i + 40])
        loss.backward()
        trainer.step(40)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
