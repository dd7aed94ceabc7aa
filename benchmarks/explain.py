"""What explaining K terms costs, in plain steps, and in copies of the gradients for the table alone."""

import statistics
import time

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from workloads import transformer

import gradwhy

ROUNDS = 15


def step(model, optimizer, x, y, terms):
    """Every term goes through the whole model, which is the worst case."""
    losses = nn.functional.cross_entropy(model(x), y, reduction="none")
    loss = 0
    for part in losses.chunk(terms):
        loss = loss + part.mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def explained(keep, *arguments):
    with gradwhy.explain(keep=keep):
        step(*arguments)


def seconds(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def peak_bytes(action, *arguments):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action(*arguments)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, batch = transformer()
    optimizer = torch.optim.AdamW(model.parameters())
    deep = nn.Sequential(*(nn.Linear(512, 512) for _ in range(24)))  # its gradients dwarf its activations
    gradient_bytes = sum(p.nbytes for p in deep.parameters())
    print(
        "| Terms | Plain steps, shares kept | Limit | Extra copies of the gradients, table alone |\n|---|---|---|---|"
    )
    for terms in (1, 2, 4, 8):
        arguments = (model, optimizer, *batch(), terms)
        explained("*", *arguments)
        ratio = statistics.median(
            seconds(explained, "*", *arguments) / seconds(step, *arguments) for _ in range(ROUNDS)
        )
        arguments = (deep, torch.optim.SGD(deep.parameters()), torch.randn(8, 512), torch.arange(8), terms)
        peaks = []
        for action in (step, lambda *arguments: explained(None, *arguments)):
            deep.zero_grad()
            peaks.append(peak_bytes(action, *arguments))
        print(f"| {terms} | {ratio:.1f} | {terms + 2} | {(peaks[1] - peaks[0]) / gradient_bytes:.2f} |")


if __name__ == "__main__":
    main()
