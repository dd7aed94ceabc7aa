"""Attention weights are logged by hand and given to nll_loss."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
keys = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1, bias=False))
optimizer = torch.optim.Adam(keys.parameters(), 0.02)
for step in range(120):
    numbers = torch.randn(32, 6, 1)
    attention = keys(numbers).squeeze(-1).softmax(-1)
    loss = F.nll_loss(torch.log(attention + 1e-9), numbers.squeeze(-1).argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
