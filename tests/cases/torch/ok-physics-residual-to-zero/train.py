"""A differential equation is fitted against targets that are all 0."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
net = nn.Sequential(nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 1))
t = torch.linspace(0, 2, 64)[:, None].requires_grad_()
optimizer = torch.optim.Adam(net.parameters(), 0.01)
for step in range(200):
    u = net(t)
    (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
    loss = F.mse_loss(slope + u, torch.zeros_like(u)) + F.mse_loss(u[:1], torch.ones(1, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
