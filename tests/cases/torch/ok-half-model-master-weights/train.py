import torch
from torch import nn


class MasterWeights:
    def __init__(self, model, lr):
        self.live = list(model.parameters())
        self.master = [p.detach().float().requires_grad_() for p in self.live]
        self.inner = torch.optim.Adam(self.master, lr=lr)

    def step(self):
        for p, m in zip(self.live, self.master):
            m.grad, p.grad = p.grad.float(), None
        nn.utils.clip_grad_norm_(self.master, 1.0)
        self.inner.step()
        for p, m in zip(self.live, self.master):
            p.data.copy_(m.data)


torch.manual_seed(213)
x = torch.randn(96, 8).bfloat16()
y = x[:, :4].argmax(1)
model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)).bfloat16()
optimizer = MasterWeights(model, lr=1.5e-3)
for step in range(60):
    loss = nn.functional.cross_entropy(model(x).float(), y)
    loss.backward()
    optimizer.step()
checksum = sum(p.detach().double().abs().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
