import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize


class LowRank(nn.Module):
    def __init__(self, rows, columns, rank=2):
        super().__init__()
        self.left = nn.Parameter(0.1 * torch.randn(rows, rank))
        self.right = nn.Parameter(0.1 * torch.randn(rank, columns))

    def forward(self, weight):
        return weight + self.left @ self.right


torch.manual_seed(92)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
opt = torch.optim.Adam(model.parameters(), lr=0.02)
parametrize.register_parametrization(model[0], "weight", LowRank(16, 8))
for step in range(60):
    x = torch.randn(64, 8)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    model.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
