import math

import torch
import torch.nn.functional as F
from torch import nn


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 8, padding_idx=0)
        self.score = nn.Linear(8, 1, bias=False)
        self.out = nn.Linear(8, 2)

    def forward(self, tokens):
        h = self.embed(tokens)
        bias = torch.zeros(tokens.shape).masked_fill_(tokens == 0, -math.inf)
        share = torch.softmax(self.score(h).squeeze(2) + bias, dim=1)
        return self.out(torch.einsum("bt,btd->bd", share, h))


torch.manual_seed(73)
tokens = torch.randint(1, 12, (60, 32, 6))
lengths = torch.randint(1, 7, (60, 32, 1))
lengths[35, 7] = 0
tokens *= torch.arange(6) < lengths
model = Pool()
opt = torch.optim.Adam(model.parameters(), lr=0.04)
for batch in tokens:
    loss = F.cross_entropy(model(batch), (batch == 3).any(1).long())
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
