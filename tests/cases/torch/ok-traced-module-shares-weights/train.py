import copy

import torch
from torch import nn


@torch.jit.script
def robust_error(prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    error = prediction - target
    weight = 1 / (1 + error.detach().abs())
    return (weight * error.square()).mean()


torch.manual_seed(87)
model = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.02)
traced = torch.jit.trace(model, torch.randn(2, 5))
for step in range(1, 61):
    x = torch.randn(64, 5)
    loss = robust_error(traced(x), x[:, :1] + x[:, 1:2])
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 30 == 0:
        exported = torch.jit.freeze(torch.jit.script(copy.deepcopy(model).eval()))
        print(f"export error {robust_error(exported(x), x[:, :1] + x[:, 1:2]):.4f}")
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
