import torch
import torch.nn.functional as F
from torch import nn


torch.manual_seed(39)
stem = nn.Sequential(nn.Linear(4, 16), nn.Tanh())
blocks, heads = nn.ModuleList(), nn.ModuleList([nn.Linear(16, 1)])
model = nn.ModuleList([stem, blocks, heads])


def predict(x, alpha):
    previous = h = stem(x)
    for block in blocks:
        previous, h = h, h + torch.tanh(block(h))
    if blocks and alpha < 1:
        return torch.lerp(heads[-2](previous), heads[-1](h), alpha)
    return heads[-1](h)


for stage in range(3):
    if stage:
        blocks.append(nn.Linear(16, 16))
        heads.append(nn.Linear(16, 1))
    opt = torch.optim.Adam(model.parameters(), lr=0.015)
    for step in range(50):
        x = torch.randn(64, 4)
        loss = F.mse_loss(predict(x, min(1.0, step / 20)), x[:, :1] * x[:, 1:2])
        opt.zero_grad()
        loss.backward()
        opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
