import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize


class Positive(nn.Module):
    def forward(self, raw):
        return raw.clamp_min(1e-3)


class Kernel(nn.Module):
    def __init__(self, centres):
        super().__init__()
        self.register_buffer("centres", centres)
        self.width = nn.Parameter(torch.full((len(centres),), math.log(0.5)))
        self.mix = nn.Linear(len(centres), 1)

    def forward(self, x):
        return self.mix(torch.exp(-self.width * (x - self.centres).square()))


torch.manual_seed(16)
model = Kernel(torch.linspace(-3, 3, 8))
parametrize.register_parametrization(model, "width", Positive())
opt = torch.optim.Adam(model.parameters(), lr=0.05)
for step in range(90):
    x = 6 * torch.rand(64, 1) - 3
    loss = F.mse_loss(model(x), torch.sin(1.5 * x))
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
