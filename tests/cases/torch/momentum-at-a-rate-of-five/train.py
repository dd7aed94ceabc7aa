"""A rate of 5 throws a regression out, and its units die."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
settings = {"lr": 5.0, "momentum": 0.9}
net = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.SGD(net.parameters(), **settings)
for step in range(250):
    x = torch.randn(64, 6)
    loss = F.cross_entropy(net(x), x[:, :4].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
