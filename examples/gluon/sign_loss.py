"""A loaded SymbolBlock that does not learn, because its loss starts with `F.sign`. `--fixed` mends it."""

import sys
import tempfile

import mxnet as mx
from mxnet import autograd, gluon, nd

import gradwhy


class BalanceLoss(gluon.HybridBlock):
    def hybrid_forward(self, F, codes):
        bits = gradwhy.ste(F.sign, codes) if "--fixed" in sys.argv else F.sign(codes)
        return F.square(F.mean(bits, axis=0))


mx.random.seed(0)
images = nd.random.uniform(shape=(64, 16))
pretrained = gluon.nn.Dense(8)
pretrained.initialize(mx.init.Xavier())
pretrained.hybridize()
pretrained(images)
with tempfile.TemporaryDirectory() as folder:
    pretrained.export(f"{folder}/net")
    net = gluon.SymbolBlock.imports(f"{folder}/net-symbol.json", "data", f"{folder}/net-0000.params")

balance = BalanceLoss()
balance.hybridize()
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.02})
for _ in range(40):
    with autograd.record():
        loss = balance(net(images))
    loss.backward()
    trainer.step(1)
print(f"loss {loss.mean().asscalar():.2f}")
