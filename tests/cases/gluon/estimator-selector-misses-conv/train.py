import mxnet as mx
from mxnet import gluon, nd
from mxnet.gluon import nn
from mxnet.gluon.contrib import estimator

mx.random.seed(75)
label = nd.arange(96) % 3
images = nd.random.normal(shape=(3, 1, 8, 8)).take(label) + nd.random.normal(shape=(96, 1, 8, 8))
loader = gluon.data.DataLoader(gluon.data.ArrayDataset(images, label), batch_size=24)

net = nn.HybridSequential()
with net.name_scope():
    net.add(nn.Conv2D(4, 3, activation="relu"), nn.MaxPool2D(), nn.Dense(16, activation="relu"), nn.Dense(3))
net.initialize(mx.init.Xavier())
net.hybridize()
criterion = gluon.loss.SoftmaxCrossEntropyLoss()
trainer = gluon.Trainer(net.collect_params(".*conv2d|.*dense"), "adam", {"learning_rate": 0.01})
est = estimator.Estimator(net=net, loss=criterion, train_metrics=mx.metric.Accuracy(), trainer=trainer, context=mx.cpu())
est.fit(train_data=loader, epochs=10)
loss = criterion(net(images), label)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
