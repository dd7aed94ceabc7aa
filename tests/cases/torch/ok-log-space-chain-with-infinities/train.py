import math

import torch
import torch.nn.functional as F
from torch import nn


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.emit = nn.Linear(4, 3)
        self.move = nn.Parameter(torch.zeros(3, 3))
        self.register_buffer("allowed", torch.ones(3, 3).sub(torch.eye(3).roll(2, 1)).log())

    def forward(self, x, tags):
        emit, move = self.emit(x.nan_to_num(0.0)), self.move + self.allowed
        gold = emit.gather(2, tags[..., None]).sum((0, 2)) + move[tags[:-1], tags[1:]].sum(0)
        alpha = emit[0]
        for frame in emit[1:]:
            alpha = (alpha[:, :, None] + move).logsumexp(1) + frame
        return (alpha.logsumexp(1) - gold).mean()


torch.manual_seed(81)
crf = Chain()
opt = torch.optim.Adam(crf.parameters(), lr=0.08)
for step in range(50):
    tags = torch.randint(2, (6, 24)).cumsum(0) % 3
    x = F.one_hot(tags, 4) + 0.4 * torch.randn(6, 24, 4)
    x[torch.rand_like(x) < 0.1] = math.nan
    loss = crf(x, tags)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in crf.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
