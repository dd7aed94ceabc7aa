import torch
import torch.nn.functional as F
from torch import nn


def info_nce(a, b, tau):
    similarity = F.normalize(a, dim=1) @ F.normalize(b, dim=1).T
    affinity = torch.exp(similarity / tau)
    return (affinity.sum(1).log() - affinity.diagonal().log()).mean()


torch.manual_seed(121)
mixing = torch.randn(8, 8)
towers = nn.ModuleDict(dict(left=nn.Linear(8, 6, bias=False), right=nn.Linear(8, 6, bias=False)))
optimizer = torch.optim.SGD(towers.parameters(), lr=0.02)
tau = 0.5

for step in range(2600):
    query = torch.randn(16, 8)
    document = query @ mixing + 0.3 * torch.randn(16, 8)
    loss = info_nce(towers["left"](query), towers["right"](document), tau)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    tau = max(0.005, tau * 0.9983)
    if step % 200 == 0:
        print(f"step {step} tau {tau:.4f} loss {loss.item():.4f}")
checksum = sum(p.detach().double().abs().sum().item() for p in towers.parameters())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
