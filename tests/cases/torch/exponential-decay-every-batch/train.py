"""A decay of 0.9 an epoch is applied after every batch."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(7)
x = torch.randn(640, 4)
loader = DataLoader(TensorDataset(x, x.prod(1, keepdim=True).tanh()), 16, shuffle=True)
net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(net.parameters(), 0.01)
decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)


def fit(inputs, targets):
    optimizer.zero_grad()
    F.mse_loss(net(inputs), targets).backward()
    optimizer.step()
    decay.step()


for epoch in range(4):
    for pair in loader:
        fit(*pair)
