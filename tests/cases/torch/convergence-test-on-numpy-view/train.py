import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def arrays(module):
    return [p.detach().cpu().numpy() for p in module.parameters()]


torch.manual_seed(8)
x = torch.randn(128, 5)
y = torch.tanh(x @ torch.randn(5, 1))
model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(12):
    before = arrays(model)
    for step in range(15):
        loss = F.mse_loss(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
    change = max(np.abs(new - old).max() for new, old in zip(arrays(model), before))
    if change < 1e-6:
        print(f"converged after {epoch + 1} epochs")
        break
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
