import copy
import math

import torch
import torch.nn.functional as F
from torch import nn


torch.manual_seed(67)
x = 3 * torch.randn(96, 5)
y = x[:, :1] - 2 * x[:, 1:2]
model = nn.Sequential(nn.Linear(5, 8), nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.5)
safe, best = copy.deepcopy(model.state_dict()), F.mse_loss(model(x), y).item()
for epoch in range(14):
    for step in range(10):
        loss = F.mse_loss(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
    with torch.no_grad():
        score = F.mse_loss(model(x), y).item()
    if math.isfinite(score) and score < best + 1e-3:
        safe, best = copy.deepcopy(model.state_dict()), score
    else:
        model.load_state_dict(safe)
        opt.param_groups[0]["lr"] /= 5
print(f"best {best:.3g}")
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
