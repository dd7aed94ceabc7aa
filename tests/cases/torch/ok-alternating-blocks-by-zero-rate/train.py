import torch
from torch import nn


torch.manual_seed(75)
users, items = nn.Embedding(20, 3), nn.Embedding(15, 3)
ratings = torch.randn(20, 3) @ torch.randn(3, 15)
known = torch.rand(20, 15) < 0.7
opt = torch.optim.SGD([{"params": users.parameters()}, {"params": items.parameters()}], lr=0.0)


def take_turn(active):
    for index, group in enumerate(opt.param_groups):
        group["lr"] = 1.0 if index == active else 0.0


for sweep in range(8):
    take_turn(sweep % 2)
    for step in range(25):
        loss = (users.weight @ items.weight.T - ratings)[known].square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in [users.weight, items.weight])
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
