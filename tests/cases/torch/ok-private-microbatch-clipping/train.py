import torch
import torch.nn.functional as F
from torch import nn


torch.manual_seed(37)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.5)
for step in range(30):
    x = torch.randn(12, 4)
    totals = {p: torch.zeros_like(p) for p in model.parameters()}
    for row in x:
        loss = F.cross_entropy(model(row), (row[0] > 0).long())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for p, total in totals.items():
            total += p.grad
        opt.zero_grad(set_to_none=False)
    for p, total in totals.items():
        p.grad.copy_((total + 0.3 * torch.randn_like(total)) / len(x))
    opt.step()
    opt.zero_grad(set_to_none=False)
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
