import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


def fgsm(net, data, label, epsilon):
    data = data.copy()
    data.attach_grad()
    with autograd.record(train_mode=False):
        attack_loss = criterion(net(data), label)
    attack_loss.backward()
    return (data + epsilon * nd.sign(data.grad)).clip(0, 1)


mx.random.seed(45)
labels = nd.arange(96) % 4
images = 0.6 * nd.random.uniform(shape=(4, 1, 7, 7)).take(labels) + 0.4 * nd.random.uniform(shape=(96, 1, 7, 7))
net = nn.HybridSequential()
net.add(nn.Conv2D(4, 3, activation="tanh"), nn.Flatten(), nn.Dense(4))
net.initialize(mx.init.Xavier())
net.hybridize()
criterion = gluon.loss.SoftmaxCrossEntropyLoss()
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01})
for epoch in range(15):
    for data, label in zip(images.split(3, axis=0), labels.split(3, axis=0)):
        perturbed = fgsm(net, data, label, 0.03)
        with autograd.record():
            loss = criterion(net(perturbed), label)
        loss.backward()
        trainer.step(32)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
