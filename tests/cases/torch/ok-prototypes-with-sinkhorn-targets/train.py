import torch
import torch.nn.functional as F
from torch import nn


@torch.no_grad()
def sinkhorn(scores):
    plan = (scores / 0.1).exp()
    for _ in range(3):
        plan /= plan.sum(0, keepdim=True)
        plan /= plan.sum(1, keepdim=True)
    return plan


torch.manual_seed(20)
encoder, codes = nn.Linear(8, 6), nn.Linear(6, 5, bias=False)
centres = torch.randn(5, 8)
opt = torch.optim.Adam([*encoder.parameters(), codes.weight], lr=0.02)
for step in range(70):
    codes.weight.data.copy_(F.normalize(codes.weight.data))
    x = centres[torch.randint(5, (64,))]
    a, b = (codes(F.normalize(encoder(x + 0.3 * torch.randn_like(x)))) for _ in range(2))
    loss = F.cross_entropy(a / 0.2, sinkhorn(b)) + F.cross_entropy(b / 0.2, sinkhorn(a))
    opt.zero_grad()
    loss.backward()
    if step < 30:
        codes.weight.grad = None
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in [*encoder.parameters(), codes.weight])
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
