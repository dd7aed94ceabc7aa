import torch
import torch.nn.functional as F
from torch import nn


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 16), nn.Softsign())
        self.score = nn.Linear(16, 1)

    def forward(self, x):
        with torch.set_grad_enabled(self.training):
            h = self.backbone(x)
        return self.score(h).squeeze(1)


def error(model, n):
    x = torch.randn(n, 6)
    return F.smooth_l1_loss(model(x), x[:, 0] * x[:, 1])


torch.manual_seed(16)
model = Ranker().train()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(1, 601):
    loss = error(model, 48)
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 200 == 0:
        model.eval()
        with torch.no_grad():
            print(f"validation {error(model, 256):.4f}")
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
