import torch
import torch.nn.functional as F
from torch import nn


def cached_step(encoder, views, chunk=16):
    with torch.no_grad():
        codes = torch.cat([encoder(part) for part in views.split(chunk)])
    codes = codes.detach().requires_grad_()
    a, b = F.normalize(codes, dim=1).chunk(2)
    loss = F.cross_entropy(a @ b.T / 0.2, torch.arange(len(a)))
    loss.backward()
    for part, grad in zip(views.split(chunk), codes.grad.split(chunk)):
        encoder(part).backward(grad)
    return loss


torch.manual_seed(216)
encoder = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 6))
opt = torch.optim.Adam(encoder.parameters(), lr=0.01)
jitter = torch.tensor([0.1] * 6 + [2.0] * 6)
for step in range(45):
    views = torch.randn(32, 12).repeat(2, 1) + jitter * torch.randn(64, 12)
    loss = cached_step(encoder, views)
    opt.step()
    opt.zero_grad()
checksum = sum(p.detach().double().abs().sum().item() for p in encoder.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
