import copy

import torch
import torch.nn.functional as F
from torch import nn


def episode(base):
    centres = base + 0.4 * torch.randn_like(base)
    labels = torch.arange(3).repeat(5)
    return [(centres[labels] + 0.5 * torch.randn(15, 6), labels) for _ in range(2)]


torch.manual_seed(208)
base = torch.randn(3, 6)
meta_model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
meta_opt = torch.optim.Adam(meta_model.parameters(), lr=0.01)

for outer in range(30):
    (xs, ys), (xq, yq) = episode(base)
    clone = copy.deepcopy(meta_model)
    inner = torch.optim.SGD(clone.parameters(), lr=0.1)
    inner.zero_grad()
    F.cross_entropy(clone(xs), ys).backward()
    inner.step()
    inner.zero_grad()
    loss = F.cross_entropy(clone(xq), yq)
    loss.backward()
    for p, fast in zip(meta_model.parameters(), clone.parameters()):
        p.grad = fast.grad.clone()
    meta_opt.step()
checksum = sum(p.detach().double().abs().sum().item() for p in meta_model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
