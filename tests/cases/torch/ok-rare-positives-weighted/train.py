"""One row in thirty is positive, and the loss weights those up."""

import torch
from torch import nn

torch.manual_seed(7)
net = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1))
criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(30.0))
optimizer = torch.optim.Adam(net.parameters(), 0.005)
for step in range(250):
    x = torch.randn(8, 6)
    loss = criterion(net(x)[:, 0], (x[:, 0] > 1.85).float())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
