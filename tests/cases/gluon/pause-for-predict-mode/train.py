from mxnet import autograd, gluon, init, np, npx
from mxnet.gluon import nn

npx.set_np()
npx.random.seed(38)


class Regressor(nn.Block):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential()
        self.encoder.add(nn.Dense(24, activation="relu"), nn.Dropout(0.5), nn.Dense(12, activation="tanh"))
        self.out = nn.Dense(1)

    def forward(self, X):
        with autograd.pause():
            H = self.encoder(X)
        return self.out(H)


X = np.random.normal(size=(120, 5))
y = np.abs(X[:, 0]) + X[:, 1]
net = Regressor()
net.initialize(init.Xavier())
trainer = gluon.Trainer([
    *net.encoder.collect_params().values(),
    *net.out.collect_params().values(),
], "adam", {"learning_rate": 0.02})
loss = gluon.loss.L2Loss()
for epoch in range(15):
    for i in range(0, 120, 30):
        with autograd.record():
            l = loss(net(X[i:i + 30]), y[i:i + 30])
        l.backward()
        trainer.step(30, ignore_stale_grad=True)

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {float(l.mean()):.6f} checksum {checksum:.6f}")
