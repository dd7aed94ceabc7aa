import math

from mxnet import autograd, gluon, np, npx

npx.set_np()
npx.random.seed(58)
vocab_size, num_hiddens, batch_size, num_steps = 7, 16, 6, 4


def get_params():
    def normal(shape):
        return np.random.normal(scale=0.1, size=shape)

    params = [normal((vocab_size, num_hiddens)), normal((num_hiddens, num_hiddens)), np.zeros(num_hiddens),
              normal((num_hiddens, vocab_size)), np.zeros(vocab_size)]
    for param in params:
        param.attach_grad()
    return params


def forward(inputs, H, params):
    W_xh, W_hh, b_h, W_hq, b_q = params
    outputs = []
    for X in inputs:
        H = np.tanh(np.dot(X, W_xh) + np.dot(H, W_hh) + b_h)
        outputs.append(np.dot(H, W_hq) + b_q)
    return np.concatenate(outputs, axis=0), H


def grad_clipping(params, theta):
    norm = math.sqrt(sum((p.grad ** 2).sum() for p in params))
    if norm > theta:
        for param in params:
            param.grad[:] *= theta / norm


corpus = (np.arange(batch_size * 33) ** 2 % vocab_size).reshape(batch_size, 33).T
params = get_params()
loss = gluon.loss.SoftmaxCrossEntropyLoss()
for epoch in range(6):
    state = np.zeros((batch_size, num_hiddens))
    for t in range(0, 32, num_steps):
        state = state.detach()
        X, y = npx.one_hot(corpus[t:t + num_steps], vocab_size), corpus[t + 1:t + 1 + num_steps].reshape(-1)
        with autograd.record():
            y_hat, state = forward(X, state, params)
            l = loss(y_hat, y).mean()
        l.backward()
        grad_clipping(params, 0.5)
        for param in params:
            param[:] = param - 0.8 * param.grad

checksum = sum(float(abs(p.asnumpy()).sum()) for p in params)
print(f"final loss {float(l):.6f} checksum {checksum:.6f}")
