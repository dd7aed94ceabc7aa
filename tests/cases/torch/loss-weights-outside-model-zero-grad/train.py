import itertools

import torch
from torch import nn


class Uncertainty(nn.Module):
    def __init__(self, tasks):
        super().__init__()
        self.log_var = nn.Parameter(torch.zeros(tasks))

    def forward(self, prediction, target):
        error = (prediction - target).square().mean(0)
        return (error * torch.exp(-self.log_var) + self.log_var).sum()


torch.manual_seed(27)
model = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 2))
criterion = Uncertainty(2)
opt = torch.optim.Adam(itertools.chain(model.parameters(), criterion.parameters()), lr=0.02)
for step in range(100):
    x = torch.randn(64, 5)
    y = x[:, :2] + torch.randn(64, 2) * torch.tensor([0.5, 1.0])
    model.zero_grad()
    loss = criterion(model(x), y)
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in [*model.parameters(), criterion.log_var])
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
