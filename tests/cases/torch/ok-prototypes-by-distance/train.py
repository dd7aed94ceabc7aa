"""Episodes of few-shot learning, in which the labels are always in the same order."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
encoder = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 8, bias=False))
labels = torch.arange(4).repeat_interleave(5)
optimizer = torch.optim.Adam(encoder.parameters(), 0.005)
for step in range(150):
    centres = F.pad(torch.randn(4, 1, 3), (0, 7))
    noise = torch.randn(4, 10, 10) * torch.tensor([0.2] * 3 + [2.0] * 7)
    support, query = encoder(centres + noise).chunk(2, 1)
    distances = (query.reshape(20, 1, 8) - support.mean(1)[None]).pow(2).sum(-1)
    loss = F.cross_entropy(-distances, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
