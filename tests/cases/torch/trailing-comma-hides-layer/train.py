import functools

import torch
import torch.nn.functional as F
from torch import nn


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv1d(1, 8, 5, padding=2)
        self.middle = nn.Conv1d(8, 8, 3, padding=1),
        self.last = nn.Conv1d(8, 1, 5, padding=2)

    def forward(self, x):
        stages = (self.first, *self.middle)
        return self.last(functools.reduce(lambda h, stage: F.silu(stage(h)), stages, x))


def waves(n):
    clean = torch.sin(torch.linspace(0, 6, 24) + 6 * torch.rand(n, 1, 1))
    return clean + 0.3 * torch.randn_like(clean), clean


torch.manual_seed(18)
net = Denoiser()
opt = torch.optim.NAdam(net.parameters(), lr=0.01)
for step in range(50):
    noisy, clean = waves(16)
    loss = F.mse_loss(net(noisy), clean)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in net.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
