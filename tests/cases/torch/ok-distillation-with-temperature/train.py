"""A student follows the softened outputs of a teacher and the labels."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
teacher = nn.Linear(8, 5).eval().requires_grad_(False)
student = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 5))
optimizer = torch.optim.Adam(student.parameters(), 0.01)
for step in range(150):
    x = 3 * torch.randn(32, 8)
    own, theirs = student(x), teacher(x)
    soft = F.kl_div(F.log_softmax(own / 4, 1), F.softmax(theirs / 4, 1), reduction="batchmean") * 16
    loss = 0.7 * soft + 0.3 * F.cross_entropy(own, theirs.argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
