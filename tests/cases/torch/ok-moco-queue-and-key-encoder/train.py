import copy

import torch
import torch.nn.functional as F
from torch import nn


class Contrast(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 6))
        self.key = copy.deepcopy(self.query)
        self.queue = F.normalize(torch.randn(96, 6))

    def forward(self, a, b):
        q = F.normalize(self.query(a))
        with torch.no_grad():
            torch._foreach_lerp_(list(self.key.parameters()), list(self.query.parameters()), 0.05)
            k = F.normalize(self.key(b))
        logits = torch.cat([(q * k).sum(1, keepdim=True), q @ self.queue.T], 1) / 0.2
        self.queue = torch.cat([k, self.queue])[:96]
        return -logits.log_softmax(1)[:, 0].mean()


torch.manual_seed(97)
model = Contrast()
opt = torch.optim.Adam(model.query.parameters(), lr=0.01)
for step in range(100):
    x = torch.randn(32, 8)
    loss = model(x + 0.1 * torch.randn_like(x), x + 0.1 * torch.randn_like(x))
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
