import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class TextCNN(nn.Block):
    def __init__(self, vocab, widths):
        super().__init__()
        self.embedding = nn.Embedding(vocab, 10)
        self.convs = []
        for width in widths:
            conv = nn.Conv1D(6, width, activation="tanh")
            conv.initialize(mx.init.Xavier())
            self.convs.append(conv)
        self.dropout = nn.Dropout(0.2)
        self.decoder = nn.Dense(2)

    def forward(self, tokens):
        h = self.embedding(tokens).transpose((0, 2, 1))
        pooled = nd.concat(*[conv(h).max(axis=2) for conv in self.convs], dim=1)
        return self.decoder(self.dropout(pooled))


mx.random.seed(82)
tokens = nd.random.randint(0, 20, shape=(128, 10)).astype("float32")
label = (tokens == 3).max(axis=1)
loader = gluon.data.DataLoader(gluon.data.ArrayDataset(tokens, label), batch_size=32)
net = TextCNN(20, (2, 3, 4))
net.initialize(mx.init.Xavier())
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.02})
ce = gluon.loss.SoftmaxCELoss()
for epoch in range(12):
    for X, y in loader:
        with autograd.record():
            loss = ce(net(X), y)
        loss.backward()
        trainer.step(X.shape[0])

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
