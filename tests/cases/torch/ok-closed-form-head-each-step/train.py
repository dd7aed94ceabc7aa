import torch
import torch.nn.functional as F
from torch import nn


torch.manual_seed(69)
features = nn.Sequential(nn.Linear(3, 8), nn.Tanh())
head = nn.Linear(8, 1, bias=False)
x = torch.randn(128, 3)
y = torch.sin(2 * x[:, :1]) + x[:, 1:2].abs()


@torch.no_grad()
def solve(h):
    head.weight.copy_(torch.linalg.solve(h.T @ h + 0.05 * torch.eye(8), h.T @ y).T)


opt = torch.optim.Adam(features.parameters(), lr=0.03)
for step in range(70):
    h = features(x)
    solve(h)
    loss = F.mse_loss(head(h), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in [*features.parameters(), head.weight])
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
