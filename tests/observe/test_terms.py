"""Faults that hide behind a second term or a second network, and the designs that look like them."""

import textwrap

import pytest
from answers import check_faulty, check_healthy
from harness import run_source

DATA = """
x = torch.randn(64, 4)
y = (x[:, :1] * x[:, 1:2]).tanh()
def network(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))
def train(loss, *parts, steps=40, before_step=lambda: None, kind=torch.optim.Adam):
    optimizer = kind([p for part in parts for p in part.parameters()], lr=0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        before_step()
        optimizer.step()
"""
CODER = """
encoder, decoder = network(4, 4), network(2, 4)
def loss():
    mean, log_spread = encoder(x).chunk(2, 1)
    code = mean + log_spread.exp() * torch.randn_like(mean)
    prior = (mean.square() + (2 * log_spread).exp() - 2 * log_spread).mean()
    return F.mse_loss(decoder({}), x) + 0.01 * prior
train(loss, encoder, decoder)
"""
ROUTER = """
net, router = network(), nn.Linear(4, 3)
def loss():
    shares = router(x).softmax(1)
    balance = {}
    return F.mse_loss(net(x) + shares[:, :1], y) + 0.1 * balance
train(loss, net, router)
"""
ROWS = """
table, tokens = nn.Embedding(8, 1), torch.arange(64) % 8
def mask():
    table.weight.grad[:4] = 0
train(lambda: F.mse_loss(table(tokens), tokens[:, None] / 8), table, before_step=mask, kind=torch.optim.{})
"""
TWINS = """
live = network()
lagging = copy.deepcopy(live)
optimizer = torch.optim.Adam({}.parameters(), lr=0.02)
for step in range(40):
    with torch.no_grad():
        action = live(x).argmax(0)
        goal = y + 0.5 * lagging(x)
    guess = {}(x)
    optimizer.zero_grad()
    F.mse_loss(guess, goal).backward()
    optimizer.step()
    if step % 10 == 9:
        lagging.load_state_dict(live.state_dict())
"""
METHODS = """
class Values(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()
    def of(self, state):
        return self.layers(state)
live, lagging = Values(), Values()
train(lambda: F.mse_loss({}.of(x), y), live)
"""
CASTS = """
net = network()
optimizer = torch.optim.Adam(net.parameters(), lr=0.02)
with torch.autocast("cpu", {}):
    for _ in range(40):
        optimizer.zero_grad()
        F.mse_loss(net(x).float(), y).backward()
        optimizer.step()
"""
CRITICS = """
first, second = network(), network()
def loss():
    one = first(x)
    other = {}(x)
    return F.mse_loss(one, y) + F.mse_loss(other, y)
train(loss, first, second)
"""
RELOADED = """
body, head = network(4, 8), nn.Linear(8, 1)
model = nn.Sequential(body, head)
train(lambda: F.mse_loss(head({}), y), model)
model, body, head = copy.deepcopy(model), None, None
model(x)
"""
WORDS = """
net, words = network(4, 300), torch.arange(64) % 8
train(lambda: F.nll_loss(net(x).{}(1), words), net, steps=5)
"""
ACTOR = """
actor, critic, lagging = network(4, 1), network(5, 1), network(5, 1)
acting, judging = (torch.optim.Adam(net.parameters(), lr=0.01) for net in (actor, critic))
for _ in range(60):
    with torch.no_grad():
        seen = torch.cat([x, actor(x)], 1)
        goal = y + 0.5 * lagging(seen)
    error = F.mse_loss(critic(seen), goal)
    judging.zero_grad()
    {}.backward()
    judging.step()
    acting.zero_grad()
    (-critic(torch.cat([x, actor(x).tanh()], 1)).mean()).backward()
    acting.step()
"""
CLIPPED = """
net, old = network(), torch.zeros(64)
def loss():
    value = net(x).view(-1)
    plain = (value - {}) ** 2
    return torch.max(plain, (old + (value - old).clamp(-0.2, 0.2) - y[:, 0]) ** 2).mean()
train(loss, net)
"""
SEEDED = """
net = network()
def loss():
    batch = torch.randn(32, 4)
    error = F.mse_loss(net(batch), batch[:, :1] * batch[:, 1:2])
    {}
    return error
train(loss, net)
"""
# A script, its fault, its mended form, and the code and line of the finding.
PAIRS = {
    "only a prior trains the encoder": (CODER, ["code.detach()"], ["code"], "graph-cut", "code.detach()"),
    "a softmax is added up": (
        ROUTER,
        ["shares.sum(1).mean()"],
        ["shares.mean(0).square().sum()"],
        "inert-loss-term",
        "balance =",
    ),
    "masked rows decay": (ROWS, ["AdamW"], ["Adam"], "freeze-ineffective", "grad[:4]"),
    "the loss runs the copy": (TWINS, ["live", "lagging"], ["live", "live"], "not-in-optimizer", "guess ="),
    "the optimizer holds the copy": (TWINS, ["lagging", "live"], ["live", "live"], "not-in-optimizer", "optimizer ="),
    "a method of the copy is called": (METHODS, ["lagging"], ["live"], "not-in-optimizer", "lagging.of"),
    "autocast keeps its casts": (CASTS, ["cache_enabled=True"], ["cache_enabled=False"], "update-lost", "autocast"),
    "one critic is run twice": (CRITICS, ["first"], ["second"], "unused-parameter", "other ="),
    "the model is replaced after training": (RELOADED, ["body(x).detach()"], ["body(x)"], "graph-cut", "detach"),
    "probabilities of many classes": (WORDS, ["softmax"], ["log_softmax"], "loss-input-mismatch", "softmax"),
    "a critic's own gradient is zero": (ACTOR, ["error.sign()"], ["error"], "zero-gradient", "sign"),
    "a critic's error is maximised": (ACTOR, ["(-error)"], ["error"], "loss-rising", "-error"),
    "a clipped value loss broadcasts": (CLIPPED, ["y"], ["y[:, 0]"], "loss-broadcast", "plain ="),
    "a seed before each backward": (SEEDED, ["torch.manual_seed(0)"], [""], "repeated-data", "manual_seed"),
}
HEALTHY = {
    "free bits hold a term at its floor": ROUTER.format("shares.mean(0).square().sum().clamp(min=5)"),
    "a probe on detached features": """
        body, head, probe = network(4, 8), nn.Linear(8, 4), nn.Linear(8, 1)
        def loss():
            features = body(x)
            return F.mse_loss(head(features), x) + F.mse_loss(probe(features.detach()), y)
        train(loss, body, head, probe)""",
    "a probe beside a self-supervised penalty": """
        body, probe = network(4, 8), nn.Linear(8, 1)
        def loss():
            one, other = body(x + 0.1 * torch.randn_like(x)), body(x + 0.1 * torch.randn_like(x))
            spread = F.relu(1 - one.std(0)).mean()
            return F.mse_loss(one, other) + spread + F.mse_loss(probe(one.detach()), y)
        train(loss, body, probe)""",
    "masked rows are written back": """
        table, tokens = nn.Embedding(8, 1), torch.arange(64) % 8
        optimizer, old = torch.optim.AdamW(table.parameters(), lr=0.02), table.weight[:4].detach().clone()
        for _ in range(40):
            optimizer.zero_grad()
            F.mse_loss(table(tokens), tokens[:, None] / 8).backward()
            table.weight.grad[:4] = 0
            optimizer.step()
            with torch.no_grad():
                table.weight[:4] = old""",
    "an anchor that is a true copy": """
        net = network()
        anchor = [p.detach().clone() for p in net.parameters()]
        def loss():
            drift = sum((p - old).square().sum() for p, old in zip(net.parameters(), anchor))
            return F.mse_loss(net(x), y) + 0.001 * drift
        train(loss, net)""",
    "an ensemble whose members train in turn": """
        members = [network(), network()]
        for member in members:
            train(lambda: F.mse_loss(member(x), y), member)""",
}


def run(source, **options):
    return run_source(DATA + textwrap.dedent(source), **options)


@pytest.mark.parametrize("name", PAIRS)
def test_the_fault_is_named_at_its_line(name, opening):
    script, faulty, _, code, at = PAIRS[name]
    check_faulty(run(script.format(*faulty), **opening), [code], [at])


@pytest.mark.parametrize("name", PAIRS)
def test_the_mended_script_raises_no_alarm(name, opening):
    script, _, mended, *_ = PAIRS[name]
    check_healthy(run(script.format(*mended), **opening))


@pytest.mark.parametrize("name", HEALTHY)
def test_a_look_alike_raises_no_alarm(name, opening):
    check_healthy(run(HEALTHY[name], **opening))


def test_two_cuts_that_fit_are_both_named():
    outcome = run("""
        body, head = network(4, 8), nn.Linear(16, 1)
        def loss():
            features = body(x)
            low = features.detach().relu()
            high = features.detach().tanh()
            return F.mse_loss(head(torch.cat([low, high], 1)), y)
        train(loss, body, head)""")
    (finding,) = outcome.alarms
    assert {site.source.split()[0] for site in (finding.site, *(m.site for m in finding.related))} == {"low", "high"}
    assert "one of them is the fault" in finding.notes[0]
