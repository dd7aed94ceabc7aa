"""A loader is cycled by a generator, with accumulation and a warm-up counted in updates."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(7)
def forever(loader):
    while True:
        yield from loader


x = torch.randn(96, 5)
batches = forever(DataLoader(TensorDataset(x, x[:, :2].sin()), 8, shuffle=True))
net = nn.Sequential(nn.Linear(5, 32), nn.GELU(), nn.Linear(32, 2))
optimizer = torch.optim.AdamW(net.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 30, (30 / (step + 1)) ** 0.5))
for update in range(120):
    for _ in range(4):
        inputs, targets = next(batches)
        (F.huber_loss(net(inputs), targets) / 4).backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
