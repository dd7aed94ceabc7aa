"""Sequence labelling with CTC, whose classes are on the last axis."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
reader, head = nn.GRU(5, 16), nn.Linear(16, 5)
optimizer = torch.optim.Adam([*reader.parameters(), *head.parameters()], 0.02)
for step in range(110):
    text = torch.randint(1, 5, (8, 3))
    frames = F.one_hot(text, 5).float().repeat_interleave(3, 1).transpose(0, 1)
    loss = F.ctc_loss(head(reader(frames)[0]).log_softmax(2), text, [9] * 8, [3] * 8)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
