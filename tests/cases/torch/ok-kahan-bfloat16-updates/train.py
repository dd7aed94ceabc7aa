import torch
import torch.nn.functional as F
from torch import nn


class KahanSGD(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                carry = self.state[p].setdefault("carry", torch.zeros_like(p))
                carry.add_(p.grad, alpha=-group["lr"])
                before = p.clone()
                p.add_(carry)
                carry.add_(before - p)


torch.manual_seed(64)
model = nn.Sequential(nn.Linear(6, 12), nn.LayerNorm(12), nn.Linear(12, 1)).bfloat16()
opt = KahanSGD(model.parameters(), lr=0.002)
for step in range(400):
    x = torch.randn(32, 6).bfloat16()
    loss = F.mse_loss(model(x).float(), 5 * x[:, :1].float().tanh())
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
