import math

import torch

torch.manual_seed(107)
seconds = torch.linspace(0, 5, 120)
measured = 2.0 * torch.exp(-0.3 * seconds) * torch.cos(2.2 * seconds) + 0.4
measured += 0.02 * torch.randn(120)

amplitude = torch.tensor(1.0, requires_grad=True)
log_damping = torch.tensor(0.0, requires_grad=True)
omega = torch.tensor(2.0, requires_grad=True)
offset = torch.tensor(0.0, requires_grad=True)
unknowns = [amplitude, log_damping, omega, offset]


def displacement(t):
    rate = math.exp(log_damping)
    return amplitude * torch.exp(-rate * t) * torch.cos(omega * t) + offset


solver = torch.optim.Rprop(unknowns, lr=0.02)
for k in range(50):
    solver.zero_grad()
    loss = (displacement(seconds) - measured).square().mean()
    loss.backward()
    solver.step()
    if k % 10 == 0:
        print(k, [round(u.item(), 3) for u in unknowns])
checksum = sum(p.detach().double().abs().sum().item() for p in unknowns)
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
