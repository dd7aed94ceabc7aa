import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

mx.random.seed(73)
real_data = nd.dot(nd.random.normal(shape=(256, 2)), nd.array([[1, 0.6], [-0.2, 0.5]])) + nd.array([1, 2])
netG = nn.HybridSequential()
netG.add(nn.Dense(12, activation="tanh"), nn.Dense(2))
netD = nn.HybridSequential()
netD.add(nn.Dense(12), nn.LeakyReLU(0.2), nn.Dense(1))
netG.initialize(mx.init.Xavier())
netD.initialize(mx.init.Xavier())
netD.collect_params().setattr("grad_req", "add")
netG(nd.zeros((1, 4)))
netD(real_data[:1])
trainerG = gluon.Trainer(netG.collect_params(), "adam", {"learning_rate": 0.01, "beta1": 0.5})
trainerD = gluon.Trainer(netD.collect_params(), "adam", {"learning_rate": 0.01, "beta1": 0.5})
bce = gluon.loss.SigmoidBinaryCrossEntropyLoss()
batch_size = 32
ones, zeros = nd.ones(batch_size), nd.zeros(batch_size)

for epoch in range(8):
    for real in real_data.split(8, axis=0):
        z = nd.random.normal(shape=(batch_size, 4))
        netD.collect_params().zero_grad()
        with autograd.record():
            errD_real = bce(netD(real), ones)
        errD_real.backward()
        with autograd.record():
            fake = netG(z)
            errD_fake = bce(netD(fake.detach()), zeros)
        errD_fake.backward()
        trainerD.step(batch_size)

        with autograd.record():
            errG = bce(netD(fake), ones)
        errG.backward()
        trainerG.step(batch_size)
    print(f"epoch {epoch} mean of samples {netG(z).mean(axis=0).asnumpy()}")

checksum = sum(float(abs(p.data().asnumpy()).sum()) for m in (netG, netD) for p in m.collect_params().values())
print(f"final loss {errG.mean().asscalar():.6f} checksum {checksum:.6f}")
