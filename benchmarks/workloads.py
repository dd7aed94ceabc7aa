"""Plain training scripts for the benchmark: `workloads.py NAME STEPS` prints the seconds from set-up to last step."""

import sys
import time

import torch
import torch._dynamo  # an optimizer imports it; that second is no part of training
from torch import nn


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


def main(name, steps):
    torch.manual_seed(0)
    start = time.perf_counter()
    model, batch = {"transformer": transformer, "mlp": mlp}[name]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(steps):
        x, y = batch()
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
