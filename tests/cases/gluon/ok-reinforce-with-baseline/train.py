import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


class ActorCritic(gluon.Block):
    def __init__(self):
        super().__init__()
        self.body = nn.Dense(16, activation="tanh")
        self.policy = nn.Dense(3)
        self.value = nn.Dense(1)

    def forward(self, x):
        h = self.body(x)
        return nd.softmax(self.policy(h)), self.value(h).reshape(-1)


mx.random.seed(67)
net = ActorCritic()
net.initialize(mx.init.Xavier())
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.02})
for episode in range(120):
    state = nd.random.normal(shape=(48, 3))
    with autograd.record():
        probs, value = net(state)
        action, log_prob = nd.random.multinomial(probs, get_prob=True)
        reward = nd.array(action.asnumpy() == state.asnumpy().argmax(axis=1))
        advantage = reward - value.detach()
        loss = -log_prob * advantage + 0.5 * nd.square(value - reward)
    loss.backward()
    trainer.step(48)
print(f"mean reward {reward.mean().asscalar():.3f}")

checksum = sum(float(abs(p.list_data()[0].asnumpy()).sum()) for p in net.collect_params().values())
print(f"final loss {loss.mean().asscalar():.6f} checksum {checksum:.6f}")
