import math

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn, rnn


class RNNModel(gluon.Block):
    def __init__(self, vocab, width):
        super().__init__()
        with self.name_scope():
            self.encoder = nn.Embedding(vocab, width)
            self.rnn = rnn.LSTM(width, input_size=width)
            self.decoder = nn.Dense(vocab, in_units=width, flatten=False)

    def forward(self, inputs, hidden):
        output, hidden = self.rnn(self.encoder(inputs), hidden)
        output, hidden = output.detach(), [h.detach() for h in hidden]
        return self.decoder(output), hidden


mx.random.seed(8)
vocab, bptt, batch_size = 12, 6, 8
corpus = nd.array(np.resize(np.random.RandomState(8).randint(vocab, size=23), (batch_size, 61)).T)
model = RNNModel(vocab, 16)
model.initialize(mx.init.Xavier())
trainer = gluon.Trainer(model.collect_params(), "adam", {"learning_rate": 0.02})
criterion = gluon.loss.SoftmaxCrossEntropyLoss()

for epoch in range(6):
    hidden = model.rnn.begin_state(batch_size=batch_size)
    for i in range(0, 60, bptt):
        data, target = corpus[i:i + bptt], corpus[i + 1:i + 1 + bptt]
        with autograd.record():
            output, hidden = model(data, hidden)
            loss = criterion(output, target).mean()
        loss.backward()
        trainer.step(1)
    print(f"epoch {epoch} perplexity {math.exp(loss.asscalar()):.2f}")

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in model.collect_params().values())
print(f"final loss {loss.asscalar():.6f} checksum {checksum:.6f}")
