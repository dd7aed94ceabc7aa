import torch
import torch.nn.functional as F
from torch import nn


@torch.no_grad()
def descend(weights, lr, limit):
    grads = [w.grad.clamp(-limit, limit) for w in weights]
    torch._foreach_add_(weights, grads, alpha=-lr)
    torch._foreach_zero_(grads)


torch.manual_seed(31)
model = nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 1)).double()
x = torch.randn(128, 4, dtype=torch.float64)
y = x[:, :1].sin() - 0.5 * x[:, 2:3]
for step in range(120):
    loss = F.mse_loss(model(x), y)
    loss.backward()
    descend(list(model.parameters()), lr=0.05, limit=2.0)
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
