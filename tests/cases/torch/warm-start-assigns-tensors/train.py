import io
from collections import OrderedDict

import torch
from torch import nn


def published_checkpoint():
    blob = io.BytesIO()
    torch.save({"trunk.weight": 0.3 * torch.randn(20, 7), "trunk.bias": torch.zeros(20)}, blob)
    blob.seek(0)
    return blob


def build():
    net = nn.Sequential(OrderedDict(trunk=nn.Linear(7, 20), act=nn.Hardswish(), energy=nn.Linear(20, 1)))
    return net, torch.optim.Adam(net.parameters(), lr=0.02)


torch.manual_seed(128)
net, opt = build()
net.load_state_dict(torch.load(published_checkpoint()), strict=False, assign=True)

molecules = torch.randn(150, 7)
energy = molecules[:, :1] * molecules[:, 1:2] + molecules[:, 2:3]
for epoch in range(45):
    loss = nn.functional.huber_loss(net(molecules), energy)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().double().abs().sum().item() for p in net.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
