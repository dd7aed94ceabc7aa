import copy

import torch
import torch.nn.functional as F
from torch import nn


torch.manual_seed(59)
x = torch.randn(128, 5)
y = x[:, :1] - x[:, 1:2].tanh()
model = nn.Sequential(nn.Linear(5, 10), nn.Tanh(), nn.Linear(10, 1))
snapshot = copy.deepcopy(model)
opt = torch.optim.SGD(model.parameters(), lr=0.08)


def gradients(net, rows):
    net.zero_grad()
    loss = F.mse_loss(net(x[rows]), y[rows])
    loss.backward()
    return loss, [p.grad for p in net.parameters()]


for epoch in range(8):
    snapshot.load_state_dict(model.state_dict())
    _, full = gradients(snapshot, slice(None))
    for rows in torch.randperm(128).split(16):
        _, stale = gradients(snapshot, rows)
        loss, live = gradients(model, rows)
        for g, old, mean in zip(live, stale, full):
            g.sub_(old).add_(mean)
        opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
