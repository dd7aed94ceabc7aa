"""Unscaled areas and prices make SGD overflow."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
area = 500 + 2000 * torch.rand(200, 1)
price = 150 * area + 20000
model = nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(50):
    loss = F.mse_loss(model(area), price)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
