import torch
import torch.nn.functional as F
from torch import nn


class Lookahead:
    def __init__(self, inner, k=5, alpha=0.5):
        self.inner, self.k, self.alpha, self.count = inner, k, alpha, 0
        self.fast = [p for group in inner.param_groups for p in group["params"]]
        self.slow = [p.detach().to("cpu") for p in self.fast]

    def zero_grad(self):
        self.inner.zero_grad()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % self.k == 0:
            for slow, fast in zip(self.slow, self.fast):
                slow += self.alpha * (fast - slow)
                fast.copy_(slow)


torch.manual_seed(75)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
opt = Lookahead(torch.optim.Adam(model.parameters(), lr=0.03))
for step in range(63):
    x = torch.randn(64, 6)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
