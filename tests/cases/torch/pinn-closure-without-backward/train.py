import math

import torch
from torch import nn

torch.manual_seed(116)
u = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
xs = torch.linspace(0, 1, 32).view(-1, 1)


def physics_loss():
    x = xs.clone().requires_grad_()
    out = u(x)
    slope, = torch.autograd.grad(out.sum(), x, create_graph=True)
    residual = slope + out - torch.cos(math.pi * x)
    return residual.pow(2).mean() + (out[0] - 1).pow(2).sum()


def closure():
    lbfgs.zero_grad()
    value = physics_loss()
    return value


adam = torch.optim.Adam(u.parameters(), lr=0.01)
for _ in range(25):
    adam.zero_grad()
    physics_loss().backward()
    adam.step()

lbfgs = torch.optim.LBFGS(u.parameters(), max_iter=2, max_eval=10, line_search_fn="strong_wolfe")
for _ in range(30):
    loss = lbfgs.step(closure)
checksum = sum(p.detach().double().abs().sum().item() for p in u.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
