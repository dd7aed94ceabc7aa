import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn


def build():
    model = nn.Sequential()
    model.add(nn.Dense(16, in_units=4, activation="relu"), nn.Dropout(0.1), nn.Dense(3, in_units=16))
    model.initialize(mx.init.Xavier())
    return model


mx.random.seed(2)
label = nd.arange(150) % 3
points = 2 * nd.random.normal(shape=(3, 4)).take(label) + nd.random.normal(shape=(150, 4))
student = build()
teacher = build()
trainer = gluon.Trainer(student.collect_params(), "adam", {"learning_rate": 0.02})
ce = gluon.loss.SoftmaxCrossEntropyLoss()
for step in range(90):
    ramp = min(1.0, max(0, step - 10) / 30)
    with autograd.record():
        guess = nd.softmax(teacher(points[30:])).detach()
        confident = guess.max(axis=1) > 0.7
        consistency = (ce(student(points[30:]), guess.argmax(axis=1)) * confident).mean()
        loss = ce(student(points[:30]), label[:30]).mean() + ramp * consistency
    loss.backward()
    trainer.step(1)
    for t, s in zip(teacher.collect_params().values(), student.collect_params().values()):
        t.data()[:] = 0.9 * t.data() + 0.1 * s.data()

checksum = sum(float(abs(p.data().asnumpy()).sum()) for m in (student, teacher) for p in m.collect_params().values())
print(f"final loss {loss.asscalar():.6f} checksum {checksum:.6f}")
