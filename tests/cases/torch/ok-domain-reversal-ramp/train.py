import math

import torch
import torch.nn.functional as F
from torch import nn


def reverse(x, strength):
    x = x.view_as(x)
    x.register_hook(lambda g: -strength * g)
    return x


torch.manual_seed(218)
extractor = nn.Sequential(nn.Linear(6, 16), nn.Tanh())
labeller, spotter = nn.Linear(16, 2), nn.Linear(16, 1)
opt = torch.optim.SGD([{"params": m.parameters()} for m in (extractor, labeller, spotter)], lr=0.1, momentum=0.8)
domain = torch.cat([torch.zeros(32, 1), torch.ones(32, 1)])

for step in range(50):
    x = torch.randn(64, 6)
    x[32:, 3:] += 1.0
    h = extractor(x)
    strength = 2 / (1 + math.exp(-8 * max(0, step - 8) / 42)) - 1
    loss = F.cross_entropy(labeller(h[:32]), (x[:32, 0] > 0).long())
    loss = loss + F.binary_cross_entropy_with_logits(spotter(reverse(h, strength)), domain)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().double().abs().sum().item() for m in (extractor, labeller, spotter) for p in m.parameters())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
