from mxnet import autograd, gluon, np, npx

npx.set_np()
npx.random.seed(91)
features = np.random.normal(size=(200, 6))
labels = (features[:, 0] * features[:, 1] + features[:, 2] > 0).astype("float32")

num_inputs, num_hiddens, num_outputs = 6, 16, 2
W1 = np.zeros((num_inputs, num_hiddens))
b1 = np.zeros(num_hiddens)
W2 = np.zeros((num_hiddens, num_outputs))
b2 = np.zeros(num_outputs)
params = [W1, b1, W2, b2]
for param in params:
    param.attach_grad()


def net(X):
    H = npx.relu(np.dot(X, W1) + b1)
    return np.dot(H, W2) + b2


def sgd(params, lr, batch_size):
    for param in params:
        param[:] = param - lr * param.grad / batch_size


loss = gluon.loss.SoftmaxCrossEntropyLoss()
batch_size, lr = 40, 0.5
for epoch in range(15):
    for i in range(0, len(features), batch_size):
        X, y = features[i:i + batch_size], labels[i:i + batch_size]
        with autograd.record():
            l = loss(net(X), y)
        l.backward()
        sgd(params, lr, batch_size)
    train_l = float(loss(net(features), labels).mean())
    print(f"epoch {epoch + 1}, loss {train_l:f}")

checksum = sum(float(abs(p.asnumpy()).sum()) for p in params)
print(f"final loss {train_l:.6f} checksum {checksum:.6f}")
