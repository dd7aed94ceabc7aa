import copy

import torch
import torch.nn.functional as F
from torch import nn


torch.manual_seed(69)
server = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))
server_opt = torch.optim.Adam(server.parameters(), lr=0.05)
shards = [torch.randn(40, 6) + 0.3 * shift for shift in range(3)]


def local_change(x):
    client = copy.deepcopy(server)
    anchor = [p.detach() for p in server.parameters()]
    opt = torch.optim.SGD(client.parameters(), lr=0.1, momentum=0.5)
    for _ in range(3):
        drift = sum((p - a).square().sum() for p, a in zip(client.parameters(), anchor))
        loss = F.cross_entropy(client(x), x[:, :3].argmax(1)) + 0.05 * drift
        opt.zero_grad()
        loss.backward()
        opt.step()
    return [a - p.detach() for a, p in zip(anchor, client.parameters())], loss


for communication in range(14):
    changes, losses = zip(*map(local_change, shards))
    for p, parts in zip(server.parameters(), zip(*changes)):
        p.grad = torch.stack(parts).mean(0)
    server_opt.step()
loss = torch.stack(losses).mean()
checksum = sum(p.detach().abs().double().sum().item() for p in server.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
