import torch
import torch.nn.functional as F
from torch import nn


def input_sensitivity(model, x):
    for p in model.parameters():
        p.grad = None
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x)[0].abs().mean().item()


torch.manual_seed(41)
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.02)
history = []
for step in range(40):
    for x in torch.randn(4, 16, 6):
        history.append(input_sensitivity(model, x))
        loss = F.mse_loss(model(x), x[:, :1] + x[:, 1:2]) / 4
        loss.backward()
    opt.step()
    opt.zero_grad()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
