from mxnet import autograd, gluon, init, np, npx
from mxnet.gluon import nn

npx.set_np()
npx.random.seed(46)


def fit_batch(net, X, y, lr):
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": lr})
    with autograd.record():
        l = loss(net(X), y)
    l.backward()
    trainer.step(X.shape[0])
    return float(l.mean())


series = np.sin(0.2 * np.arange(165)) + np.random.normal(0, 0.1, (165,))
features = np.stack([series[i:160 + i] for i in range(5)], axis=1)
labels = series[5:]
net = nn.Sequential()
net.add(nn.Dense(10, activation="relu"), nn.Dense(1))
net.initialize(init.Xavier())
loss = gluon.loss.L2Loss()
for epoch in range(12):
    for i in range(0, 160, 32):
        value = fit_batch(net, features[i:i + 32], labels[i:i + 32], 0.01 * 0.9 ** epoch)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {value:.6f} checksum {checksum:.6f}")
