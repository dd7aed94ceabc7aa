import torch
import torch.nn.functional as F
from torch import nn


class InPlaceMomentum(torch.optim.Optimizer):
    def __init__(self, params, lr, momentum):
        super().__init__(params, dict(lr=lr, momentum=momentum))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            grads = [p.grad for p in group["params"]]
            torch._foreach_add_(group["params"], grads, alpha=-group["lr"])
            torch._foreach_mul_(grads, group["momentum"])


torch.manual_seed(11)
model = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 1))
opt = InPlaceMomentum(model.parameters(), lr=0.03, momentum=0.8)
for step in range(90):
    x = torch.randn(64, 5)
    loss = F.mse_loss(model(x), x[:, :1] - x[:, 2:3].tanh())
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
