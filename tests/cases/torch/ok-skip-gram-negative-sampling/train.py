"""Word vectors from pairs, against constant targets of 1 and of 0."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
centre, context = nn.Embedding(40, 8), nn.Embedding(40, 8)
optimizer = torch.optim.Adam([centre.weight, context.weight], 0.05)
for step in range(150):
    words = torch.randint(40, (64,))
    near, far = words // 4 * 4 + torch.randint(4, (64,)), torch.randint(40, (64,))
    positive, negative = ((centre(words) * context(other)).sum(1) for other in (near, far))
    loss = F.binary_cross_entropy_with_logits(positive, torch.ones(64))
    loss = loss + F.binary_cross_entropy_with_logits(negative, torch.zeros(64))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
