"""A batch function seeds numpy on each call, so it always draws the same rows."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
features = torch.randn(1000, 8)
labels = features[:, :4].argmax(1)


def get_batch(size, seed=42):
    np.random.seed(seed)
    rows = np.random.choice(len(features), size)
    return features[rows], labels[rows]


net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(net.parameters(), 0.01)
for step in range(80):
    x, y = get_batch(32)
    optimizer.zero_grad()
    F.cross_entropy(net(x), y).backward()
    optimizer.step()
