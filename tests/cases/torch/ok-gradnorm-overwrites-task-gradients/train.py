import torch
import torch.nn.functional as F
from torch import nn


torch.manual_seed(9)
trunk = nn.Sequential(nn.Linear(5, 16), nn.Tanh())
heads = nn.Linear(16, 2)
share = nn.Parameter(torch.ones(2))
opt = torch.optim.Adam([*trunk.parameters(), *heads.parameters(), share], lr=0.02)
for step in range(70):
    x = torch.randn(64, 5)
    errors = (heads(trunk(x)) - x[:, :2] * torch.tensor([1.0, 3.0])).square().mean(0)
    loss = share @ errors
    opt.zero_grad()
    loss.backward(retain_graph=True)
    sizes = torch.stack([torch.autograd.grad(e, trunk[0].weight, retain_graph=True)[0].norm() for e in errors])
    balance = F.l1_loss(share * sizes, (share * sizes).mean().detach().expand(2))
    (share.grad,) = torch.autograd.grad(balance, share)
    opt.step()
    share.data = 2 * F.normalize(share.data.clamp_min(0.05), p=1, dim=0)
checksum = sum(p.detach().abs().double().sum().item() for p in [*trunk.parameters(), *heads.parameters(), share])
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
