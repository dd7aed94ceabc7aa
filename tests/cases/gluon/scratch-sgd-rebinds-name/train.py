import mxnet as mx
from mxnet import autograd, nd


def linreg(X, w, b):
    return nd.dot(X, w) + b


def squared_loss(y_hat, y):
    return (y_hat - y.reshape(y_hat.shape)) ** 2 / 2


def sgd(params, lr, batch_size):
    for param in params:
        param = param - lr * param.grad / batch_size


mx.random.seed(29)
features = nd.random.normal(shape=(200, 3))
labels = nd.dot(features, nd.array([1.5, -2.0, 0.7])) + 3 + nd.random.normal(scale=0.1, shape=200)
w = nd.random.normal(scale=0.01, shape=(3, 1))
b = nd.zeros(shape=(1,))
w.attach_grad()
b.attach_grad()
for epoch in range(5):
    for i in range(0, 200, 20):
        with autograd.record():
            l = squared_loss(linreg(features[i:i + 20], w, b), labels[i:i + 20])
        l.backward()
        sgd([w, b], 0.05, 20)
    train_l = squared_loss(linreg(features, w, b), labels)
    print("epoch %d, loss %f" % (epoch + 1, train_l.mean().asscalar()))

checksum = sum(float(abs(p.asnumpy()).sum()) for p in (w, b))
print(f"final loss {train_l.mean().asscalar():.6f} checksum {checksum:.6f}")
