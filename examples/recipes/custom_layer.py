"""A layer with parameters of its own, trained without an optimizer."""

import torch
import torch.nn.functional as F
from torch import nn


class Polynomial(nn.Module):
    def __init__(self, degree):
        super().__init__()
        # Scale and move first, wrap last: `nn.Parameter(...) * 0.1` is a plain tensor, which the module ignores.
        self.offset = nn.Parameter(0.1 * torch.randn(()))
        # A plain list would hide these from `parameters()`.
        self.factors = nn.ParameterList(nn.Parameter(0.1 * torch.randn(())) for _ in range(degree))

    def forward(self, x):
        return self.offset + sum(factor * x**power for power, factor in enumerate(self.factors, 1))


torch.manual_seed(0)
x = torch.linspace(-1, 1, 64)
y = 1 - 2 * x + 3 * x**2
layer = Polynomial(2)

for _ in range(200):
    layer.zero_grad()
    F.mse_loss(layer(x), y).backward()
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter -= 0.5 * parameter.grad  # in place: `parameter = parameter - ...` only rebinds the name

for name, parameter in layer.named_parameters():
    print(f"{name}: {parameter.item():.3f}")
