"""One picture is fitted from its coordinates, on the same batch at every step."""

import torch
from torch import nn

torch.manual_seed(7)
grid = torch.cartesian_prod(torch.linspace(-1, 1, 16), torch.linspace(-1, 1, 16))
picture = (grid.norm(dim=1, keepdim=True) < 0.6).float()
net = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1), nn.Sigmoid())
optimizer = torch.optim.Adam(net.parameters(), 0.01)
for step in range(200):
    loss = (net(grid) - picture).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
