"""One block, called three times under a triplet loss."""

import mxnet as mx
from mxnet import autograd, gluon, nd

import gradwhy

mx.random.seed(0)
anchor, positive, negative = nd.random.normal(shape=(3, 32, 10))
encoder = gluon.nn.Dense(4, use_bias=False)
encoder.initialize(mx.init.Xavier())
encoder.hybridize()
triplet = gluon.loss.TripletLoss()
trainer = gluon.Trainer(encoder.collect_params(), "sgd")

with gradwhy.explain() as why:
    with autograd.record():
        loss = triplet(encoder(anchor), encoder(positive), encoder(negative))
    loss.backward()
    trainer.step(32)
print(why)
