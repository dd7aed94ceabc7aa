"""Modes, schedulers and data that repeats, each mistake beside the healthy code that looks like it."""

import textwrap

import pytest
from answers import check_faulty, check_healthy
from harness import run_source

SCRIPT = """
import random
from torch.optim.lr_scheduler import *
from torch.utils.data import *
X = torch.randn(320, 8)
Y = X[:, :3].argmax(1)
rows, held = TensorDataset(X[:256], Y[:256]), (X[256:], Y[256:])
loader = DataLoader(rows, 16, shuffle=True)
net = nn.Sequential(nn.Linear(8, 32), {layer}, nn.ReLU(), nn.Linear(32, 3))
opt = torch.optim.Adam(net.parameters(), lr=0.01)
{setup}
def score():
    with torch.no_grad():
        return (net(held[0]).argmax(1) == held[1]).float().mean()
for epoch in range({epochs}):
    {start}
    for {batches}:
        {before}
        opt.zero_grad()
        F.cross_entropy(net(x), y).backward()
        opt.step()
        {each}
    {end}
print(sum(p.double().sum().item() for p in net.parameters()), torch.rand(1))
"""
DROPOUT, NORM = "nn.Dropout(0.1)", "nn.BatchNorm1d(32)"


def script(layer="nn.Identity()", setup="", epochs=6, batches="x, y in loader", **lines):
    lines = {"start": "", "before": "", "each": "", "end": ""} | lines
    return SCRIPT.format(layer=layer, setup=textwrap.dedent(setup), epochs=epochs, batches=batches, **lines)


TOKENS = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.rnn, self.head = nn.Embedding(3, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 3)
        def forward(self, x):
            return self.head(self.rnn(self.embed(x), torch.zeros(1, len(x), 8))[0][:, -1])
    net, words = Net(), torch.randint(3, (256, 4))
    loader = DataLoader(TensorDataset(words, words[:, -1]), 16)
    opt = torch.optim.Adam(net.parameters(), lr=0.01)
"""
NOISY = """
    class Noisy(Dataset):
        rng = None
        def __len__(self): return 256
        def __getitem__(self, i): return X[i] + 0.1 * torch.tensor({}, dtype=torch.float), Y[i]
    data = Noisy()
    data.rng = np.random.default_rng(0)
    loader = DataLoader(data, 16, shuffle=True, num_workers=2)
"""
STREAM = """
    class Stream(IterableDataset):
        def __iter__(self): return (rows[i] for i in range({}))
    loader = DataLoader(Stream(), 16, num_workers=2)
"""
ALWAYS = """
    class Drop(nn.Module):
        def forward(self, x): return {}
    net[1] = Drop()
"""
SAMPLER = "loader = DataLoader(rows, 16, sampler=DistributedSampler(rows, 1, 0))"
PROPER = {"start": "net.train()", "end": "net.eval(); score()"}
SGD = "opt = torch.optim.SGD(net.parameters(), lr=0.1)"

MISTAKES = {
    "training-in-eval-mode": {
        "dropout": (script(DROPOUT, end="net.eval(); score()"), "net.eval()"),
        "BatchNorm": (script(NORM, end="net.train(False); score()"), "train(False)"),
        "only before the loop": (script(DROPOUT, "net.train()", end="net.eval(); score()"), "net.eval()"),
    },
    "evaluating-in-train-mode": {
        "dropout": (script(DROPOUT, end="score()"), "net(held[0])"),
        "BatchNorm": (script(NORM, end="score()"), "net(held[0])"),
        "functional": (script(setup=ALWAYS.format("F.dropout(x, 0.1)"), **PROPER), "F.dropout"),
        "built in forward": (script(setup=ALWAYS.format("nn.Dropout(0.1)(x)"), **PROPER), "nn.Dropout(0.1)(x)"),
    },
    "schedule-misused": {
        "never stepped": (script(setup="plan = StepLR(opt, 2)"), "StepLR"),
        "epochs by batch": (script(setup="plan = StepLR(opt, 2, 0.75)", each="plan.step()"), "plan.step()"),
        "cosine by batch": (script(setup="plan = CosineAnnealingLR(opt, 6)", each="plan.step()"), "plan.step()"),
        "batches by epoch": (script(setup="plan = CosineAnnealingLR(opt, 96)", end="plan.step()"), "plan.step()"),
        "old optimizer": (script(setup=f"plan = StepLR(opt, 2)\n{SGD}", end="plan.step()"), "StepLR"),
    },
    "repeated-data": {
        "first batch": (
            script(setup="loader = DataLoader(rows, 16)", batches="_ in range(8)", before="x, y = next(iter(loader))"),
            "next(iter",
        ),
        "first batch of tokens": (
            script(setup=TOKENS, batches="_ in range(8)", before="x, y = next(iter(loader))"),
            "next(iter",
        ),
        "old variables": (script(setup="x, y = X[:16], Y[:16]", batches="a, b in loader"), "a, b in loader"),
        "seed in the loop": (script(start="torch.manual_seed(1)"), "manual_seed(1)"),
        "no set_epoch": (script(setup=SAMPLER), "in loader"),
        "workers share a generator": (script(setup=NOISY.format("self.rng.normal(size=8)"), epochs=2), "in loader"),
        "workers share a stream": (script(setup=STREAM.format(128), epochs=2), "in loader"),
    },
}
FAULTS = {f"{code}: {name}": (code, *case) for code, cases in MISTAKES.items() for name, case in cases.items()}
HEALTHY = {
    "both switches": script(DROPOUT, **PROPER),
    "no layer that has modes": script(end="net.eval(); score()"),
    "eval mode from the start": script(DROPOUT, "net.eval()", end="score()"),
    "BatchNorm frozen": script(NORM, start="net.train(); net[1].train(epoch < 2)", end="net.eval(); score()"),
    "dropout of 0": script("nn.Dropout(0.0)", end="score()"),
    "functional with the mode": script(setup=ALWAYS.format("F.dropout(x, 0.1, self.training)"), **PROPER),
    "the batch scored again": script(DROPOUT, each="with torch.no_grad(): (net(x).argmax(1) == y).sum()"),
    "statistics refreshed": script(NORM, end="torch.optim.swa_utils.update_bn(loader, net)"),
    "an attack in eval mode": script(
        DROPOUT,
        before="net.eval(); x.requires_grad_(); g, = torch.autograd.grad(F.cross_entropy(net(x), y), x); "
        "x = (x + 0.01 * g.sign()).detach(); net.train()",
    ),
    "by epoch": script(setup="plan = StepLR(opt, 2, 0.5)", end="plan.step()"),
    "by batch": script(setup="plan = OneCycleLR(opt, 0.02, total_steps=96)", each="plan.step()"),
    "restarts": script(setup="plan = CosineAnnealingWarmRestarts(opt, 16)", each="plan.step()"),
    "stopped early": script(setup="plan = CosineAnnealingLR(opt, 200)", end="plan.step()"),
    "plateau": script(setup="plan = ReduceLROnPlateau(opt, 'max')", end="plan.step(score())"),
    "one after another": script(
        setup="plan = SequentialLR(opt, [LinearLR(opt, 0.1, total_iters=8), CosineAnnealingLR(opt, 88)], [8])",
        each="plan.step()",
    ),
    "tokens with a zero state": script(setup=TOKENS),
    "one-hot batches": script(
        setup="codes = F.one_hot(Y, 8).float()\nloader = DataLoader(TensorDataset(codes, codes[:, :3]), 16)"
    ),
    "a fresh shuffle for each batch": script(batches="_ in range(8)", before="x, y = next(iter(loader))"),
    "full batch": script(setup="loader = DataLoader(rows, 256)", epochs=40),
    "one batch overfitted": script(setup="x, y = next(iter(loader))", batches="_ in range(8)"),
    "a seed for each epoch": script(start="torch.manual_seed(epoch)"),
    "set_epoch": script(setup=SAMPLER, start="loader.sampler.set_epoch(epoch)"),
    "workers with torch's seeds": script(setup=NOISY.format("np.random.normal(size=8)"), epochs=3),
    "workers with shares": script(setup=STREAM.format("get_worker_info().id, 256, 2"), epochs=2),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_mistake_is_named_at_its_line(name, opening):
    code, source, at = FAULTS[name]
    check_faulty(run_source(source, **opening), [code], [at])


@pytest.mark.parametrize("name", HEALTHY)
def test_its_look_alike_raises_no_alarm(name, opening):
    check_healthy(run_source(HEALTHY[name], **opening))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_watching_it_changes_no_bit(name):
    source = FAULTS[name][1]
    assert run_source(source).stdout == run_source(source, watched=False).stdout


def test_validation_in_train_mode_is_found_when_another_model_runs_first_in_training():
    source = """
    teacher = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)).requires_grad_(False)
    net = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.1), nn.ReLU(), nn.Linear(32, 3))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    held, truth = torch.randn(16, 8), torch.randn(16, 3)
    for step in range(100):
        y = teacher(x := torch.randn(16, 8))
        optimizer.zero_grad()
        F.mse_loss(net(x), y).backward()
        optimizer.step()
        if step % 30 == 1:
            with torch.no_grad():
                F.mse_loss(net(held), truth)
    """
    check_faulty(run_source(source, opening_ops=0), ["evaluating-in-train-mode"], ["net(held)"])


def test_settings_that_are_numpy_numbers():
    source = """
import numpy as np
net = nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=np.logspace(-2, -1, 2)[1], momentum=np.float32(0.5))
for step in range(30):
    optimizer.zero_grad()
    net(torch.randn(8, 4)).square().mean().backward()
    nn.utils.clip_grad_norm_(net.parameters(), np.float64(5))
    optimizer.step()
"""
    check_healthy(run_source(source))


def test_a_scheduler_beside_a_stream_whose_first_batch_was_taken_for_a_look():
    setup = """
    class Stream(IterableDataset):
        def __iter__(self):
            while True:
                yield from rows
    stream = iter(DataLoader(Stream(), 16))
    next(stream)
    scheduler = CosineAnnealingLR(opt, 60)
    """
    lines = {"before": "x, y = next(stream)", "each": "scheduler.step()"}
    check_healthy(run_source(script(setup=setup, epochs=1, batches="_ in range(60)", **lines)))


def test_a_dict_that_another_thread_fills_does_not_end_the_watching():
    source = """
    import sys
    log = {"start": 0}
    sys.setprofile(lambda frame, *_: log.setdefault(len(log)) if "masking" in frame.f_code.co_filename else None)
    holder = [nn.Linear(4, 1)]
    optimizer = torch.optim.SGD(holder[0].parameters(), lr=0.1)
    sys.setprofile(None)
    for step in range(20):
        optimizer.zero_grad()
        holder[0](torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    print(len(log) > 1)
    """
    outcome = run_source(source)
    check_healthy(outcome)
    assert outcome.stdout == "True\n"


MASKED = """
net = nn.Linear(4, 3)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(400):
    x = torch.randn(64, 4)
    if step == {when}:
        with torch.no_grad():
            net.bias[{index}] = -float("inf")
    optimizer.zero_grad()
    F.cross_entropy(net(x), (x[:, 0] > 0).long()).backward()
    optimizer.step()
"""


@pytest.mark.parametrize("when", [5, 200])
@pytest.mark.parametrize(("index", "codes"), [(2, []), (1, ["non-finite"])], ids=["unused", "used"])
def test_a_class_may_be_ruled_out_in_the_middle_of_a_run_unless_it_is_a_target(when, index, codes):
    outcome = run_source(MASKED.format(when=when, index=index), opening_ops=0)
    assert [finding.code for finding in outcome.alarms] == codes
