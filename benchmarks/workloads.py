"""Plain training scripts for the benchmarks: `workloads.py NAME STEPS [EXTRA]` prints seconds and peak megabytes."""

import contextlib
import importlib
import os
import sys

import rivals
import torch
import torch._dynamo  # an optimizer imports it; that second is no part of training
from torch import nn
from turns import Turns

import gradwhy

BUDGETS = {"transformer": "256MB", "mlp": "32MB"}  # all copies fit in the first; the second is soon reached


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(256, 128), encoder, nn.Linear(128, 256), nn.Flatten(0, 1))

    def batch():
        tokens = torch.randint(256, (16, 32))
        return tokens, tokens.roll(1, 1).flatten()

    return model, batch


def mlp():
    model = nn.Sequential(nn.Linear(64, 192), nn.ReLU(), nn.Linear(192, 192), nn.ReLU(), nn.Linear(192, 10))

    def batch():
        x = torch.randn(64, 64)
        return x, x[:, :10].argmax(1)

    return model, batch


def wide():
    """100 million weights."""
    model = nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(4096, 4096), nn.Tanh())))
    return model, lambda: (torch.randn(16, 4096), torch.arange(16))


class Many(nn.ModuleList):
    def forward(self, x):
        return torch.stack([layer(x) for layer in self]).mean(0)


def many(tensors):
    def batch():
        x = torch.randn(16, 16)
        return x, x.argmax(1)

    return Many(nn.Linear(16, 16) for _ in range(tensors // 2)), batch


def build(name):
    return many(int(name)) if name.isdigit() else {"transformer": transformer, "mlp": mlp, "wide": wide}[name]()


@contextlib.contextmanager
def history(model, how, budget):
    """Of the last layer, at every step."""
    index = max(index for index, layer in enumerate(model) if isinstance(layer, nn.Linear))
    if how == "keep":
        with gradwhy.watch(model, keep=f"model.{index}.*", budget=budget):
            yield None
    else:
        clones = []
        yield lambda step: clones.append([p.detach().clone() for p in model[index].parameters()])


def scaled(steps, turns):
    """Accumulation over two batches, a gradient scaler and a scheduler."""
    (model, batch), scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        for _ in range(2):
            x, y = batch()
            scaler.scale(nn.functional.cross_entropy(model(x), y) / 2).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        turns.step()


def gan(steps, turns):
    def net(inputs, outputs):
        model = nn.Sequential(nn.Linear(inputs, 192), nn.LeakyReLU(), nn.Linear(192, 192), nn.LeakyReLU())
        return model.append(nn.Linear(192, outputs)), torch.optim.Adam(model.parameters(), 2e-4, (0.5, 0.999))

    (generator, for_generator), (critic, for_critic) = net(16, 64), net(64, 1)
    criterion, ones, zeros = nn.BCEWithLogitsLoss(), torch.ones(64, 1), torch.zeros(64, 1)
    for _ in range(steps):
        real, fake = torch.randn(64, 64) / 2 + 1, generator(torch.randn(64, 16))
        for_critic.zero_grad()
        (criterion(critic(real), ones) + criterion(critic(fake.detach()), zeros)).backward()
        for_critic.step()
        for_generator.zero_grad()
        criterion(critic(fake), ones).backward()
        for_generator.step()
        turns.step()


def buffer(steps, turns):
    """As an agent does, it acts 120 times for each step before it takes the first."""
    (model, batch), kept = mlp(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(steps):
        for _ in range(120):
            with torch.no_grad():
                kept.append(model(torch.randn(64)).argmax().item())
        turns.step()
    for _ in range(steps):
        x, y = batch()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        turns.step()


def unrolled(steps, turns):
    """L-BFGS on a cell that is unrolled over a thousand values."""
    cell, head = nn.LSTMCell(1, 32), nn.Linear(32, 1)
    waves = (torch.arange(1001) / 20 + 6 * torch.rand(32, 1)).sin()
    optimizer = torch.optim.LBFGS([*cell.parameters(), *head.parameters()], lr=0.5, max_iter=5)

    def closure():
        optimizer.zero_grad()
        state, outputs = None, []
        for value in waves[:, :-1].split(1, dim=1):
            state = cell(value, state)
            outputs.append(head(state[0]))
        loss = nn.functional.mse_loss(torch.cat(outputs, dim=1), waves[:, 1:])
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
        turns.step()


LOOPS = {loop.__name__: loop for loop in (scaled, gan, buffer, unrolled)}


def main(name, steps, extra=None):
    """`extra` is a rival, or `clone` or `keep` for a history by hand or by gradwhy."""
    for module in (
        ["gradwhy.api.watch", "gradwhy.observe.torch"] if extra == "keep" else [rivals.MODULES.get(extra, "torch")]
    ):
        importlib.import_module(module)
    if distributed := "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    turns = Turns(steps, threads=not distributed)
    if name in LOOPS:
        LOOPS[name](steps, turns)
        return turns.finish()
    model, batch = build(name)
    wrapped = nn.parallel.DistributedDataParallel(model) if distributed else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3 if name != "wide" else 1e-5)
    if extra in rivals.MODULES:
        context = getattr(rivals, extra)(model, optimizer)
    else:
        context = history(model, extra, BUDGETS[name]) if extra else contextlib.nullcontext()
    with context as after_step:
        for step in range(steps):
            x, y = batch()
            loss = nn.functional.cross_entropy(wrapped(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if after_step:
                after_step(step)
            turns.step()
    turns.finish()
    if distributed:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
