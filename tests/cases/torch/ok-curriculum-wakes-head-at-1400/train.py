import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


torch.manual_seed(63)
trunk = nn.Sequential(nn.Linear(4, 10), nn.Tanh())
easy, hard = nn.Linear(10, 1), nn.Linear(10, 1)
model = nn.ModuleList([trunk, easy, hard])
opt = torch.optim.SGD(model.parameters(), lr=0.05)


def hard_share(step):
    return float(np.interp(step, [1400, 1430], [0.0, 1.0]))


for step in range(1500):
    x = torch.randn(16, 4)
    h = trunk(x)
    loss = (
        F.mse_loss(easy(h), x[:, :1])
        + hard_share(step) * F.mse_loss(hard(h), x[:, 1:2] - x[:, 2:3])
        + F.relu(trunk[0].weight.norm() - 20)
    )
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
