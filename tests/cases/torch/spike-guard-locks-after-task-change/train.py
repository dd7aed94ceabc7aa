import torch
import torch.nn.functional as F
from torch import nn


class SpikeGuard:
    def __init__(self, opt):
        self.opt, self.typical = opt, None

    def step(self, value):
        if self.typical is not None and value > 4 * self.typical:
            return
        self.typical = value if self.typical is None else 0.9 * self.typical + 0.1 * value
        self.opt.step()


torch.manual_seed(46)
model = nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
guard = SpikeGuard(opt)
for step in range(700):
    x = torch.randn(48, 4)
    y = (x[:, :1] if step < 300 else x[:, :1] + 2 * x[:, 1:2]) + 0.1 * torch.randn(48, 1)
    loss = F.mse_loss(model(x), y)
    opt.zero_grad()
    loss.backward()
    guard.step(loss.item())
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
