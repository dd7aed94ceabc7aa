"""Plain training scripts for the benchmark: `workloads.py NAME STEPS` prints its seconds and peak megabytes."""

import contextlib
import os
import resource
import sys
import time

import torch
import torch._dynamo  # an optimizer imports it; that second is no part of training
from torch import nn

import gradwhy
import gradwhy.observe.torch  # imported before the clock starts, as torch is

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


def main(name, steps, history="none"):
    """`history` is `clone` to copy the last layer by hand at every step, or `keep` to have gradwhy do it."""
    torch.manual_seed(0)
    watch = gradwhy.watch if history == "keep" else None
    start = time.perf_counter()
    model, batch = {"transformer": transformer, "mlp": mlp}[name]()
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    wrapped = nn.parallel.DistributedDataParallel(model) if "RANK" in os.environ else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    index = max(index for index, layer in enumerate(model) if isinstance(layer, nn.Linear))
    clones = []
    with watch(model, keep=f"model.{index}.*", budget=BUDGETS[name]) if watch else contextlib.nullcontext():
        for _ in range(steps):
            x, y = batch()
            loss = nn.functional.cross_entropy(wrapped(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if history == "clone":
                clones.append([p.detach().clone() for p in model[index].parameters()])
    if os.environ.get("RANK", "0") == "0":
        print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    if wrapped is not model:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
