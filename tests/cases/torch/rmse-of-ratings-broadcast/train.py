"""Matrix factorisation whose bias keeps its last axis."""

import torch
from torch import nn

torch.manual_seed(7)
users, items = nn.Embedding(30, 4), nn.Embedding(20, 4)
user_bias = nn.Embedding(30, 1)
truth = torch.randn(30, 2) @ torch.randn(2, 20)
optimizer = torch.optim.Adam([*users.parameters(), *items.parameters(), *user_bias.parameters()], 0.05)
for step in range(120):
    u, i = torch.randint(30, (64,)), torch.randint(20, (64,))
    predicted = (users(u) * items(i)).sum(1) + user_bias(u)
    rmse = torch.sqrt(torch.mean((predicted - truth[u, i]) ** 2))
    optimizer.zero_grad()
    rmse.backward()
    optimizer.step()
