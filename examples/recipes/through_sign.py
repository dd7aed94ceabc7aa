"""Train a layer whose output goes through `sign`, three ways. Each is scored with the real `sign`, on unseen data."""

import cma
import torch
import torch.nn.functional as F
from torch import nn

import gradwhy

torch.manual_seed(0)
teacher = torch.randn(8, 4)
x, unseen = torch.randn(512, 8), torch.randn(2048, 8)
bits = torch.sign(x @ teacher)


def new_layer():
    torch.manual_seed(1)
    return nn.Linear(8, 4)


def by_gradient(binarize):
    layer = new_layer()
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.03)
    for _ in range(200):
        optimizer.zero_grad()
        F.mse_loss(binarize(layer(x)), bits).backward()
        optimizer.step()
    return layer


def by_search():
    layer = new_layer().requires_grad_(False)

    def load(vector):
        nn.utils.vector_to_parameters(torch.tensor(vector, dtype=torch.float32), layer.parameters())

    def loss(vector):
        load(vector)
        return F.mse_loss(torch.sign(layer(x)), bits).item()

    first = nn.utils.parameters_to_vector(layer.parameters()).tolist()
    search = cma.CMAEvolutionStrategy(first, 0.3, {"seed": 1, "popsize": 20, "verbose": -9})
    for _ in range(200):
        candidates = search.ask()
        search.tell(candidates, [loss(candidate) for candidate in candidates])
    load(search.result.xbest)
    return layer


layers = {
    "untrained": new_layer().requires_grad_(False),
    "straight-through": by_gradient(lambda h: gradwhy.ste(torch.sign, h)),
    "smooth stand-in": by_gradient(lambda h: torch.tanh(5 * h)),
    "gradient-free": by_search(),
}
with torch.no_grad():
    for way, layer in layers.items():
        right = torch.sign(layer(unseen)) == torch.sign(unseen @ teacher)
        print(f"{way}: {right.float().mean():.3f}")
