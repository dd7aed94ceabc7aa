import torch
import torch.nn.functional as F
from torch import nn


class MultiTask(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.shared = nn.Sequential(nn.Linear(8, 20), nn.ReLU())
        self.heads = nn.ModuleDict({name: nn.Linear(20, n) for name, n in sizes.items()})

    def forward(self, x):
        h = self.shared(x)
        return {name: head(h) for name, head in self.heads.items()}


torch.manual_seed(58)
model = MultiTask({"topic": 4, "spam": 1})
opt = torch.optim.Adam(model.parameters(), lr=0.02)
for step in range(60):
    x = torch.randn(64, 8)
    targets = {"topic": F.one_hot(x[:, :4].argmax(1), 4).float(), "spam": (x[:, 5:6] > 0).float()}
    logits = model(x)
    loss = sum(
        F.cross_entropy(logits[name], target)
        for name, target in targets.items()
    )
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
