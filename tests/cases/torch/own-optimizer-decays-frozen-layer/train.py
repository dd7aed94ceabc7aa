import torch
import torch.nn.functional as F
from torch import nn


class SignDescent(torch.optim.Optimizer):
    def __init__(self, params, lr, decay):
        super().__init__(params, dict(lr=lr, decay=decay))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            weights = group["params"]
            torch._foreach_mul_(weights, 1 - group["lr"] * group["decay"])
            for p in weights:
                if p.grad is not None:
                    p.add_(p.grad.sign(), alpha=-group["lr"])


torch.manual_seed(97)
model = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 1))
model[0].requires_grad_(False)
opt = SignDescent(model.parameters(), lr=0.01, decay=0.5)
for step in range(90):
    x = torch.randn(64, 6)
    loss = F.mse_loss(model(x), x[:, :1] - x[:, 1:2])
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
