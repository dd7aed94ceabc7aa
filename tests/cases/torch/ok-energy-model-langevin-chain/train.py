import torch
from torch import nn


torch.manual_seed(73)
energy = nn.Sequential(nn.Linear(2, 24), nn.SiLU(), nn.Linear(24, 1))
opt = torch.optim.Adam(energy.parameters(), lr=0.01)
chain = torch.randn(64, 2)


def langevin(x):
    energy.requires_grad_(False)
    for _ in range(5):
        x = x.detach().requires_grad_()
        energy(x).sum().backward()
        x = x - 0.2 * x.grad + 0.1 * torch.randn_like(x)
    energy.requires_grad_(True)
    return x.detach().clamp(-4, 4)


for step in range(70):
    chain = langevin(chain)
    real = 1.5 + 0.3 * torch.randn(64, 2)
    loss = energy(real).mean() - energy(chain).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"chain mean {chain.mean():.3f}")
checksum = sum(p.detach().abs().double().sum().item() for p in energy.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
