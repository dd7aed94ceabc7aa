import torch
import torch.nn.functional as F
from torch import nn


def batch(n):
    x = torch.randn(n, 8)
    return x.half(), x[:, :3].argmax(1)


torch.manual_seed(74)
model = nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 3))
model = model.half()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(40):
    x, y = batch(64)
    loss = F.cross_entropy(model(x).float(), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
