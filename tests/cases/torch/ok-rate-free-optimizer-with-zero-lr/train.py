import functools

import torch
import torch.nn.functional as F
from torch import nn


class Polyak(torch.optim.Optimizer):
    def __init__(self, params, cap):
        super().__init__(params, {"lr": 0.0, "cap": cap})

    def step(self, closure):
        loss = closure()
        for group in self.param_groups:
            square = sum(p.grad.square().sum() for p in group["params"])
            size = min(group["cap"], loss.item() / (square.item() + 1e-12))
            for p in group["params"]:
                p.data.add_(p.grad, alpha=-size)
        return loss


torch.manual_seed(27)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
opt = Polyak(model.parameters(), cap=0.2)


def closure(x):
    opt.zero_grad()
    loss = F.mse_loss(model(x), x[:, :1].sin())
    loss.backward()
    return loss


for batch in torch.randn(80, 48, 4):
    loss = opt.step(functools.partial(closure, batch))
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
