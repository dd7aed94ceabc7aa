"""Counts are predicted through a softplus, with many zeros among them."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1), nn.Softplus())
optimizer = torch.optim.Adam(net.parameters(), 0.01)
for step in range(200):
    x = torch.randn(64, 4)
    loss = F.l1_loss(net(x), torch.poisson((x[:, :1] * 1.2).exp()))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
