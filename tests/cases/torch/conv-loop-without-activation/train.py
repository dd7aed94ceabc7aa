"""A loop over convolutions and norms that forgets the activation."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(c, 8, 3, padding=1) for c in (1, 8, 8))
        self.norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(3))
        self.act, self.head = nn.SiLU(), nn.Linear(8, 2)

    def forward(self, x):
        for conv, norm in zip(self.convs, self.norms):
            x = norm(conv(x))
        return self.head(x.mean((2, 3)))


net = Net()
optimizer = torch.optim.Adam(net.parameters(), 0.01)
for step in range(120):
    y = torch.randint(2, (16,))
    x = torch.randn(16, 1, 6, 6) * (1 + y[:, None, None, None])
    optimizer.zero_grad()
    F.cross_entropy(net(x), y).backward()
    optimizer.step()
