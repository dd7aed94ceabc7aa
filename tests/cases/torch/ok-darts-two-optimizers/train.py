import torch
import torch.nn.functional as F
from torch import nn


class Zero(nn.Module):
    def forward(self, x):
        return x.mul(0.0)


class Supernet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(6, 12), nn.Linear(12, 2)
        self.ops = nn.ModuleList([Zero(), nn.Identity(), nn.Sequential(nn.ReLU(), nn.Linear(12, 12))])
        self._alphas = (1e-3 * torch.randn(3)).requires_grad_()

    def forward(self, x):
        h = self.stem(x)
        return self.head(sum(w * op(h) for w, op in zip(self._alphas.softmax(0), self.ops)))


def descend(optimizer):
    x = torch.randn(64, 6)
    optimizer.zero_grad()
    loss = F.cross_entropy(supernet(x), (x[:, 0] * x[:, 1] > 0).long())
    loss.backward()
    optimizer.step()
    return loss


torch.manual_seed(222)
supernet = Supernet()
weight_opt = torch.optim.Adam(supernet.parameters(), lr=0.02)
arch_opt = torch.optim.Adam([supernet._alphas], lr=0.05)
for step in range(50):
    if step >= 20:
        descend(arch_opt)
    loss = descend(weight_opt)
checksum = sum(p.detach().double().abs().sum().item() for p in supernet.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
