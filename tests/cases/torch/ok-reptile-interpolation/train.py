from copy import deepcopy

import torch
from torch import nn

torch.manual_seed(207)
model = nn.Sequential(nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 1))
x = torch.linspace(-3, 3, 40)[:, None]


def adapt(y, steps=4):
    inner = torch.optim.SGD(model.parameters(), lr=0.04)
    for _ in range(steps):
        inner.zero_grad()
        loss = (model(x) - y).pow(2).mean()
        loss.backward()
        inner.step()
    return loss


for task in range(15):
    before = deepcopy(model.state_dict())
    loss = adapt((1.5 + 0.3 * torch.rand(())) * torch.sin(0.7 * x + 0.2 * torch.rand(())))
    after = model.state_dict()
    rate = 0.4 * (1 - task / 15)
    model.load_state_dict({name: before[name] + rate * (after[name] - before[name]) for name in before})
checksum = sum(p.detach().double().abs().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
