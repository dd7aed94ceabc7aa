"""Tell three spirals apart. Every weight moves, and the loss hardly does."""

import torch
from torch import nn


def batch():
    arm, radius = torch.randint(3, (64,)), 0.3 + 1.7 * torch.rand(64)
    angle = 2.1 * arm + radius
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arm


torch.manual_seed(0)
net = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 3))
optimizer = torch.optim.Adam(net.parameters(), lr=1e-5)
for _ in range(250):
    points, arms = batch()
    loss = nn.functional.cross_entropy(net(points), arms)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
