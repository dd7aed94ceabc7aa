import numpy as np
import torch
from torch import nn

torch.manual_seed(214)
net = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1))


def d(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def residual(points):
    x = points.detach().requires_grad_(True)
    u = x * (1 - x) * net(x)
    source = torch.from_numpy(np.pi**2 * np.sin(np.pi * x.detach().numpy()))
    return d(d(u, x), x) + source


points = torch.rand(32, 1)
opt = torch.optim.Adam(net.parameters(), lr=0.03)
for step in range(60):
    if step % 15 == 14:
        pool = torch.rand(100, 1)
        worst = residual(pool).abs().detach().flatten().topk(6).indices
        points = torch.cat([points, pool[worst]])
    opt.zero_grad()
    loss = residual(points).square().mean()
    loss.backward()
    opt.step()
checksum = sum(p.detach().double().abs().sum().item() for p in net.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
