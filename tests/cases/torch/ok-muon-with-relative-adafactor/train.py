import torch
import torch.nn.functional as F
from torch import nn


class Orthogonal(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": None})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p)).lerp_(p.grad, 0.2)
            u = (momentum / (momentum.norm() + 1e-7)).bfloat16()
            for _ in range(4):
                u = 1.5 * u - 0.5 * u @ u.T @ u
            p.data = p.data - 0.3 * p.square().mean().sqrt() * u.float()
            p.grad = None


torch.manual_seed(43)
model = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 3))
optimizers = [
    Orthogonal([p for p in model.parameters() if p.ndim == 2]),
    torch.optim.Adafactor([p for p in model.parameters() if p.ndim == 1]),
]
for step in range(60):
    x = torch.randn(64, 6)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    loss.backward()
    for opt in optimizers:
        opt.step()
        opt.zero_grad()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
