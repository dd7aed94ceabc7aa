from mxnet import autograd, gluon, init, np, npx
from mxnet.gluon import nn

npx.set_np()
npx.random.seed(85)
loss = gluon.loss.L2Loss()


def get_net():
    net = nn.Sequential()
    net.add(nn.Dense(8, activation="relu"), nn.Dense(1))
    net.initialize(init.Xavier())
    return net


def train(net, X, y, num_epochs):
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.05, "wd": 1e-3})
    for epoch in range(num_epochs):
        with autograd.record():
            l = loss(net(X), y)
        l.backward()
        trainer.step(len(X))


features = np.random.normal(size=(120, 6))
labels = features[:, 0] * 2 + np.abs(features[:, 1])
for fold in range(4):
    held = np.array([i for i in range(120) if i % 4 == fold], dtype="int32")
    kept = np.array([i for i in range(120) if i % 4 != fold], dtype="int32")
    net = get_net()
    train(net, features[kept], labels[kept], 30)
    valid_l = float(loss(net(features[held]), labels[held]).mean())
    print(f"fold {fold + 1}, valid loss {valid_l:f}")

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {valid_l:.6f} checksum {checksum:.6f}")
