import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(226)
body = nn.Sequential(nn.Linear(6, 20), nn.Tanh())
heads = nn.ModuleList(nn.Linear(20, 2) for _ in range(2))
anchors = []


def task_loss(task, n):
    x = torch.randn(n, 6)
    return F.cross_entropy(heads[task](body(x)), (x[:, task] + x[:, task + 2] > 0).long())


for task in range(2):
    opt = torch.optim.Adam([*body.parameters(), *heads[task].parameters()], lr=0.02)
    for step in range(28):
        loss = task_loss(task, 48) + sum(20 * (f * (p - old) ** 2).sum() for p, old, f in anchors)
        opt.zero_grad()
        loss.backward()
        opt.step()
    fisher = [torch.zeros_like(p) for p in body.parameters()]
    for _ in range(20):
        opt.zero_grad()
        task_loss(task, 1).backward()
        for f, p in zip(fisher, body.parameters()):
            f += p.grad.data ** 2 / 20
    opt.zero_grad()
    anchors += [(p, p.data.clone(), f) for p, f in zip(body.parameters(), fisher)]
checksum = sum(p.detach().double().abs().sum().item() for m in (body, heads) for p in m.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
