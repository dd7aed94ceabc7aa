"""How many steps a late fault takes to be reported with its line, and how much of an irregular run is traced."""

import contextlib
import itertools
import statistics

import torch
from torch import nn
from torch.nn.functional import mse_loss

from gradwhy.config import Config
from gradwhy.diagnose import diagnose
from gradwhy.launch.options import Options
from gradwhy.observe.recording.recorder import Recorder
from gradwhy.observe.torch import FRAMEWORK

STARTS = [range(1500, 1900, 57), range(10_000, 11_600, 229)]  # before the gaps widen, and at their widest
FAULTS = {  # by code, what happens to the hidden layer's output, and what is added to the loss
    "graph-cut": (lambda h: h.detach(), lambda h: 0),
    "zero-gradient": (lambda h: h.sign(), lambda h: 0),
    "non-finite": (lambda h: h, lambda h: 0),  # the root in the loss gets a negative number
    "inert-loss-term": (lambda h: h, lambda h: h.detach().abs().mean()),
}


@contextlib.contextmanager
def watching():
    """As `gradwhy run` does."""
    observer = FRAMEWORK.observe(Recorder(Options()))
    yield observer
    observer.stop()


def root(h, broken):
    return (h.square() + (-1 if broken else 1)).sqrt().mean()


def delay(code, start):
    torch.manual_seed(0)
    net, (change, term) = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)), FAULTS[code]
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    with watching() as observer:
        for step in range(start + 4000):
            x = torch.randn(16, 4)
            h = change(net[0](x)) if step >= start else net[0](x)
            loss = mse_loss(net[1](h), x[:, :1].sin()) + (step >= start and term(h))
            loss = loss + 0.01 * root(h, broken=step >= start and code == "non-finite")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step >= start and (code != "inert-loss-term" or step % 10 == 0):
                observer.guard.run(observer.bring_up_to_date)
                found = [each for each in diagnose([observer.evidence], Config()).findings if each.code == code]
                if found and found[0].site.function in ("<lambda>", "root"):
                    return step - start + 1
    return float("inf")


def gan():
    generator, critic = nn.Linear(4, 2), nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizers = [torch.optim.Adam(net.parameters(), lr=1e-3) for net in (critic, generator)]
    while True:
        fake = generator(torch.randn(16, 4))
        for optimizer, sign, batch in zip(optimizers, (1, -1), (fake.detach(), fake), strict=True):
            loss = nn.functional.softplus(sign * critic(batch)).mean()
            loss = loss + (sign > 0 and nn.functional.softplus(-critic(torch.randn(16, 2) + 2)).mean())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        yield


def experts():
    net = nn.ModuleList(nn.Linear(4, 1) for _ in range(16))
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
    while True:
        x, chosen = torch.randn(16, 4), torch.multinomial(0.8 ** torch.arange(16.0), 2)
        loss = mse_loss(sum(net[index](x) for index in chosen), x[:, :1].sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield


def traced_share(training):
    torch.manual_seed(0)
    with watching() as observer:
        traced = [observer.tracing for _ in zip(range(5000), training(), strict=False)]
    return statistics.mean(traced[1000:])


if __name__ == "__main__":
    torch.set_num_threads(1)
    for starts, code in itertools.product(STARTS, FAULTS):
        delays = [delay(code, start) for start in starts]
        figure = f"{statistics.median(delays):.0f} steps ({min(delays)}-{max(delays)})"
        print(f"{code}, after step {starts[0]:,}: {figure}", flush=True)
    for training in (gan, experts):
        print(f"{training.__name__}: {traced_share(training):.1%} of steps 1,000-5,000 are traced")
