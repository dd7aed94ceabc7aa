import torch
import torch.nn.functional as F
from torch import nn


class LossScale:
    def __init__(self):
        self.value, self.good = 2.0 ** 26, 0

    def unscale(self, weights):
        if not all(w.grad.isfinite().all() for w in weights):
            self.value, self.good = self.value / 2, 0
            return False
        for w in weights:
            w.grad.copy_(w.grad.float() / self.value)
        self.good += 1
        self.value *= 2 if self.good % 8 == 0 else 1
        return True


torch.manual_seed(90)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3)).half()
opt, scale = torch.optim.SGD(model.parameters(), lr=0.4), LossScale()
for step in range(70):
    x = torch.randn(48, 6)
    loss = F.cross_entropy(model(x.half()).float(), x[:, :3].argmax(1))
    opt.zero_grad()
    (scale.value * loss).backward()
    if scale.unscale(list(model.parameters())):
        opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
