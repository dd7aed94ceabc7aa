"""A hand-written focal loss that expects logits, after a sigmoid."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
def focal(logits, targets, gamma=2.0):
    plain = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return ((1 - torch.exp(-plain)) ** gamma * plain).mean()


net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))
optimizer = torch.optim.RMSprop(net.parameters(), 0.01)
for step in range(60):
    image = torch.randn(4, 1, 8, 8)
    mask = torch.sigmoid(net(image))
    optimizer.zero_grad()
    focal(mask, (image > 0.5).float()).backward()
    optimizer.step()
