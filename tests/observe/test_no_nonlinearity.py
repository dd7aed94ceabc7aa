"""Models that are one affine map, and those that only look it."""

import textwrap

import pytest
from answers import check_faulty, check_healthy
from harness import run_source
from selection import mostly_slow

DATA = """
x = torch.randn(64, 6)
y = (x[:, :1] * x[:, 1:2] > 0).float()
images, tokens = torch.randn(64, 2, 8, 8), torch.randint(20, (64, 3))
a, b, c = nn.Linear(6, 16), nn.Linear(16, 16), nn.Linear(16, 1)
def train(loss, *parts, steps=6):
    weights = [p for part in parts for p in (part.parameters() if isinstance(part, nn.Module) else [part])]
    optimizer = torch.optim.Adam([p for p in weights if p.requires_grad], lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
def fit(forward, *parts, steps=6):
    train(lambda: F.mse_loss(forward(), y), *(parts or (a, b, c)), steps=steps)
"""
FAULTY = {
    "calls": """
        def forward():
            h = a(x)  # here
            h = b(h)
            return c(h)
        fit(forward)""",
    "final sigmoid": "train(lambda: F.binary_cross_entropy(c(b(a(x))).sigmoid(), y), a, b, c)  # here",
    "final softmax in a loss by hand": """
        net = nn.Sequential(a, b, nn.Linear(16, 2), nn.Softmax(1))
        train(lambda: -(net(x).log() * torch.cat([y, 1 - y], 1)).sum(1).mean(), net)""",
    "batch norm and dropout": """
        net = nn.Sequential(nn.BatchNorm1d(6), a, nn.BatchNorm1d(16), nn.Dropout(0.1), b, nn.Identity(), c)
        fit(lambda: net(x), net)""",
    "residual sums": "fit(lambda: c((h := a(x)) + 0.5 * b(h)))  # here",
    "convolutions and average pooling": """
        net = nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1),  # here
            nn.AvgPool2d(2), nn.Conv2d(4, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1))
        fit(lambda: net(images), net)""",
    "matmuls and updates by hand": """
        w1, w2, w3 = (torch.randn(shape).mul(0.2).requires_grad_() for shape in [(6, 16), (16, 16), (16, 1)])
        for _ in range(6):
            h = x @ w1  # here
            out = torch.mm(h, w2) @ w3
            (out - y).pow(2).mean().backward()
            with torch.no_grad():
                for w in (w1, w2, w3):
                    w -= 0.01 * w.grad
                    w.grad = None""",
    "column vectors": """
        w1, w2, w3 = (nn.Parameter(torch.randn(shape) / 4) for shape in [(16, 6), (16, 16), (1, 16)])
        fit(lambda: (w3 @ (w2 @ (w1 @ x.T))).T, w1, w2, w3)  # here""",
    "layers with sampled weights": """
        class Bayesian(nn.Module):
            def __init__(self, n, m):
                super().__init__()
                self.mean, self.rho = nn.Parameter(torch.randn(m, n) / 4), nn.Parameter(torch.full((m, n), -4.0))
            def forward(self, x):
                return F.linear(x, self.mean + F.softplus(self.rho) * torch.randn_like(self.rho))
        p, q, r = Bayesian(6, 16), Bayesian(16, 16), Bayesian(16, 1)
        fit(lambda: r(q(p(x))), p, q, r)  # here""",
    "embeddings": """
        table = nn.Embedding(20, 2)
        fit(lambda: c(b(a(table(tokens).view(64, 6)))), table, a, b, c)  # here""",
    "an autoencoder": """
        net = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 2), nn.Linear(2, 4), nn.Linear(4, 6))  # here
        train(lambda: F.mse_loss(net(x), x), net)""",
    "a Q-network and its target": """
        net = nn.Sequential(a, b, nn.Linear(16, 3))
        target = copy.deepcopy(net)
        def loss():
            with torch.no_grad():
                goal = y + 0.9 * target(x.flip(0)).max(1, keepdim=True).values
            return F.smooth_l1_loss(net(x).gather(1, tokens[:, :1] % 3), goal)
        train(loss, net)""",
    "two layers that do not fit": "fit(lambda: c(a(x)), a, c, steps=60)  # here",
    "a flat curve": """
        x, y = torch.cat([x, -x]), torch.cat([y, y])
        fit(lambda: c(b(a(x))), steps=150)  # here""",
    "a dropped module": """
        act = nn.Tanh()
        def forward():
            h = b(a(x).relu())
            act(h)  # here
            return c(h)
        fit(forward)""",
    "a weight penalty": "train(lambda: F.mse_loss(c(b(a(x))), y) + 0.01 * a.weight.norm(), a, b, c)  # here",
    "the wrong variable": """
        def forward():
            h = a(x)
            active = torch.tanh(h)  # here
            return c(h)
        fit(forward, a, c)""",
    "a dropped function": """
        def forward():
            h = a(x)
            F.relu(h)  # here
            return c(h)
        fit(forward, a, c)""",
    "one dropped method of two": """
        def forward():
            h = b(a(x).relu())
            h.relu()  # here
            return c(h)
        fit(forward)""",
}
HEALTHY = {
    "in place": "fit(lambda: (h := a(x), nn.ReLU(inplace=True)(h), c(b(h)))[-1])",
    "in place on a view": "fit(lambda: (h := a(x), h[:, :8].relu_(), c(b(h)))[-1])",
    "in place on data": "fit(lambda: (h := a(x), h.data.clamp_(min=0), c(b(h)))[-1])",
    "a mask": "fit(lambda: c(b((h := a(x)) * (h > 0))))",
    "a square": "fit(lambda: c(b((h := a(x)) * h)))",
    "a last layer by hand": "w = nn.Parameter(torch.ones(16))\nfit(lambda: (b(a(x)).relu() * w).sum(1, True), a, b, w)",
    "max pooling": "fit(lambda: c(b(F.max_pool1d(a(x)[:, None], 3, 1, 1)[:, 0])))",
    "layer norm": "fit(lambda: c(b(F.layer_norm(a(x), [16]))))",
    "a recurrent last layer": "cell = nn.GRUCell(1, 1)\nfit(lambda: cell(c(b(a(x))), y), a, b, c, cell)",
    "a probe": "probe = nn.Linear(6, 1)\nfit(lambda: probe(x), probe, steps=60)",
    "two layers in a short run": "fit(lambda: c(a(x)), a, c)",
    "two layers that fit": "y = x.sum(1, keepdim=True)\nfit(lambda: c(a(x)), a, c, steps=60)",
    "a product of weights": "fit(lambda: x @ (c.weight @ b.weight @ a.weight).T, a.weight, b.weight, c.weight)",
    "a cross network on the input": """
        cross, out = nn.ModuleList(nn.Linear(6, 6) for _ in range(3)), nn.Linear(6, 1)
        def forward():
            h = x
            for layer in cross:
                h = x * layer(h) + h
            return out(h)
        fit(forward, cross, out)""",
    "LoRA on a linear model": """
        base, down, up = nn.Linear(6, 1).requires_grad_(False), nn.Linear(6, 2), nn.Linear(2, 1)
        fit(lambda: base(x) + up(down(x)), down, up, steps=60)""",
    "a Tucker convolution": """
        net = nn.Sequential(nn.Conv2d(2, 1, 1), nn.Conv2d(1, 1, 3, padding=1), nn.Conv2d(1, 2, 1))
        train(lambda: F.mse_loss(net(images), images), net)""",
    "a separable convolution": """
        net = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1, groups=2), nn.Conv2d(2, 2, 1))
        train(lambda: F.mse_loss(net(images), images.flip(0)), net, steps=60)""",
    "two towers": """
        left, right = nn.Sequential(a, b, nn.Linear(16, 16)), nn.Embedding(20, 16)
        other = nn.Linear(16, 16)
        fit(lambda: (left(x) * other(right(tokens[:, 0]))).sum(1, True), left, right, other)""",
    "a forecaster over time and channels": """
        time, channels = nn.Linear(8, 8), nn.Linear(2, 1)
        fit(lambda: channels(time(images[:, :, 0]).transpose(1, 2)).mean(1), time, channels, steps=60)""",
    "a linear recurrence": "fit(lambda: c(b(b(b(a(x))))))",
    "graph propagation": "mix = torch.rand(64, 64) / 32\nfit(lambda: c(mix @ b(mix @ a(x))))",
    "a frozen nonlinear part": """
        body = nn.Sequential(nn.Linear(6, 6), nn.ReLU()).requires_grad_(False)
        fit(lambda: c(b(a(body(x)))))""",
    "a scripted part": "act = torch.jit.script(nn.ReLU())\nfit(lambda: c(b(act(a(x)))))",
    "a function of its own": """
        class Same(torch.autograd.Function):
            forward = staticmethod(lambda ctx, h: torch.from_numpy(np.maximum(h.detach().numpy(), 0)))
            backward = staticmethod(lambda ctx, g: g)
        fit(lambda: c(b(Same.apply(a(x)))))""",
    "a checkpointed part": """
        from torch.utils.checkpoint import checkpoint
        fit(lambda: c(b(checkpoint(torch.relu, a(x), use_reentrant=True))))""",
    "an activation that is only measured": """
        def forward():
            h = b(a(x).relu())
            share = (h.relu() > 0).float().mean().item()
            return c(h)
        fit(forward)""",
    "an activation that is switched on later": """
        fit(lambda: c(b(a(x))), steps=3)
        fit(lambda: c(b(a(x).relu())), steps=20)""",
    "a deep linear model that fits noisy data": """
        y = x.sum(1, keepdim=True) + 0.3 * torch.randn(64, 1)
        fit(lambda: c(b(a(x))), steps=60)""",
    "a deep linear baseline beside the real model": """
        y = x[:, :1] + y
        for act in (nn.Identity, nn.ReLU):
            net = nn.Sequential(nn.Linear(6, 16), act(), nn.Linear(16, 16), act(), nn.Linear(16, 1))
            fit(lambda: net(x), net, steps=30)""",
    "matrix factorisation": """
        users, items, biases = nn.Embedding(20, 4), nn.Embedding(20, 4), nn.Embedding(20, 1)
        def forward():
            return (users(tokens[:, 0]) * items(tokens[:, 1])).sum(1, True) + biases(tokens[:, 1])
        fit(forward, users, items, biases, steps=60)""",
    "deep matrix factorisation": """
        net, goal = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3))), torch.randn(8, 8)
        train(lambda: F.mse_loss(net[2](net[1](net[0].weight.t())), goal), net)""",
    "skip-gram with negative samples": """
        words, contexts = nn.Embedding(20, 8), nn.Embedding(20, 8)
        def loss():
            scores = torch.bmm(contexts(tokens[:, 1:]), words(tokens[:, 0])[..., None])[..., 0]
            return -(F.logsigmoid(scores[:, 0]) + F.logsigmoid(-scores[:, 1])).mean()
        train(loss, words, contexts, steps=60)""",
    "a bag of words in one-hot vectors": """
        net = nn.Sequential(nn.Linear(20, 8, bias=False), nn.Linear(8, 20))
        train(lambda: F.cross_entropy(net(F.one_hot(tokens[:, 0], 20).float()), tokens[:, 1]), net, steps=60)""",
    "a projection and a probe on features without a graph": """
        body = nn.Sequential(nn.Linear(6, 6), nn.ReLU()).requires_grad_(False)
        fit(lambda: c(a(torch.no_grad()(body)(x))), a, c, steps=60)""",
    "a factorised embedding": """
        table, up, out = nn.Embedding(20, 2), nn.Linear(2, 16), nn.Linear(16, 20)
        train(lambda: F.cross_entropy(out(up(table(tokens[:, 0])).tanh()), tokens[:, 1]), table, up, out)""",
    "a linear generator and a critic": """
        critic = nn.Sequential(nn.Linear(1, 8), nn.ReLU(), nn.Linear(8, 1))
        fit(lambda: critic(c(b(a(x)))), a, b, c, critic)""",
    "features that a hook takes before the activation": """
        body, kept = nn.Sequential(a, nn.ReLU(), b, nn.ReLU()), []
        b.register_forward_hook(lambda module, inputs, output: kept.append(output))
        def forward():
            body(x)
            return c(kept.pop())
        fit(forward)""",
    "a linear variational autoencoder": """
        encoder, decoder = nn.Linear(6, 16), nn.Linear(8, 6)
        def loss():
            mean, spread = encoder(x).split(8, 1)
            return F.mse_loss(decoder(mean + spread.exp() * torch.randn(64, 8)), x) + mean.square().mean()
        train(loss, encoder, decoder, steps=60)""",
}


def run(source):
    return run_source(DATA + textwrap.dedent(source))


@pytest.mark.parametrize("name", mostly_slow(FAULTY))
def test_it_is_found(name):
    place = "# here" if "# here" in FAULTY[name] else "a, b, c = "
    check_faulty(run(FAULTY[name]), ["no-nonlinearity"], [place])


@pytest.mark.parametrize("name", mostly_slow(HEALTHY))
def test_a_look_alike_is_left_alone(name):
    check_healthy(run(HEALTHY[name]))


def test_a_skipped_block_explains_it():
    source = "net = nn.ModuleList([a, b, c, nn.PReLU()])\nfit(lambda: c(b(a(x))), net)"
    assert [finding.code for finding in run(source).alarms] == ["unused-parameter"]


def test_a_model_that_was_built_before_watching_began():
    source = """
        import gradwhy
        net = nn.Sequential(a, b, c)
        try:
            gradwhy.assert_learns(lambda: fit(lambda: net(x), net))
        except AssertionError as error:
            print(error)
    """
    said = run_source(DATA + textwrap.dedent(source), watched=False).stdout
    assert "the 3 layers of `net` can learn no more" in said
    assert "net = nn.Sequential(a, b, c)" in said
