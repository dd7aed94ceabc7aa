import torch
import torch.nn.functional as F
from torch import nn


class Additive(nn.Module):
    def __init__(self):
        super().__init__()
        self.groups = nn.ModuleDict({name: nn.Linear(3, 1, bias=False) for name in ("age", "dose", "site")})

    def forward(self, x):
        return sum(layer(part) for layer, part in zip(self.groups.values(), x.split(3, 1)))


torch.manual_seed(78)
x = torch.randn(256, 9)
y = 2 * x[:, :1] - x[:, 4:5] + 0.1 * torch.randn(256, 1)
model = Additive()
lr, strength = 0.02, 0.3
opt = torch.optim.SGD(model.parameters(), lr=lr)
for step in range(100):
    loss = F.mse_loss(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    with torch.no_grad():
        for w in model.parameters():
            w.mul_((1 - lr * strength / w.norm().clamp_min(1e-12)).clamp_min(0))
print("kept", [name for name, layer in model.groups.items() if layer.weight.any()])
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
