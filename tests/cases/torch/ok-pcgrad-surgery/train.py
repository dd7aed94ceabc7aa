import torch
from torch import nn


def harvest(loss, net):
    loss.backward(retain_graph=True)
    flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in net.parameters()])
    net.zero_grad()
    return flat


def project(g, other):
    return g - torch.clamp(g @ other, max=0) / (other @ other + 1e-12) * other


torch.manual_seed(225)
net = nn.ModuleList([nn.Linear(5, 14), nn.Linear(14, 1), nn.Linear(14, 1)])
opt = torch.optim.Adam(net.parameters(), lr=0.02)
sizes = [p.numel() for p in net.parameters()]
for step in range(45):
    x = torch.randn(64, 5)
    h = net[0](x).relu()
    price, demand = (net[1](h) - x[:, :1].abs()).pow(2).mean(), (net[2](h) + x[:, :1]).pow(2).mean()
    g1, g2 = harvest(price, net), harvest(demand, net)
    for p, g in zip(net.parameters(), (project(g1, g2) + project(g2, g1)).split(sizes)):
        p.grad = g.view_as(p)
    opt.step()
    opt.zero_grad()
checksum = sum(p.detach().double().abs().sum().item() for p in net.parameters())
print(f"final loss {(price + demand).item():.6g} checksum {checksum:.6f}")
