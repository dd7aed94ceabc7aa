import torch
import torch.nn.functional as F
from torch import nn


torch.manual_seed(53)
value = nn.Sequential(nn.Linear(7, 8), nn.Tanh(), nn.Linear(8, 1))
states = torch.eye(7)
for episode in range(60):
    traces = [torch.zeros_like(p) for p in value.parameters()]
    here = 3
    while 0 < here < 6:
        there = here + (1 if torch.rand(()) < 0.6 else -1)
        estimate = value(states[here])
        value.zero_grad()
        estimate.backward()
        target = float(there == 6) if there in (0, 6) else value(states[there]).item()
        for p, trace in zip(value.parameters(), traces):
            trace.mul_(0.7).add_(p.grad)
            p.data.add_(trace, alpha=0.03 * (target - estimate.item()))
        here = there
    truth = (1 - (2 / 3) ** torch.arange(1, 6)) / (1 - (2 / 3) ** 6)
    loss = F.mse_loss(value(states[1:6]).squeeze(1), truth)
checksum = sum(p.detach().abs().double().sum().item() for p in value.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
