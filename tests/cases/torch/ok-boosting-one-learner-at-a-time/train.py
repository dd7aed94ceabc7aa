import torch
import torch.nn.functional as F
from torch import nn


class Boosted:
    def __init__(self):
        self.learners = []

    @torch.no_grad()
    def __call__(self, x):
        return sum((0.8 * learner(x) for learner in self.learners), torch.zeros(len(x), 1))


torch.manual_seed(63)
x = torch.randn(128, 3)
y = x[:, :1].sin() + x[:, 1:2] * x[:, 2:]
ensemble = Boosted()
for stage in range(5):
    learner = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    opt = torch.optim.Adam(learner.parameters(), lr=0.08)
    for step in range(30):
        loss = F.mse_loss(ensemble(x) + learner(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
    ensemble.learners.append(learner)
checksum = sum(p.detach().abs().double().sum().item() for p in nn.ModuleList(ensemble.learners).parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
