import torch
import torch.nn.functional as F
from torch import nn


def perturb(model, x, y, eps=0.15, alpha=0.06):
    delta = torch.zeros_like(x, requires_grad=True)
    for _ in range(3):
        F.cross_entropy(model(x + delta), y).backward()
        delta.data = (delta + alpha * delta.grad.sign()).clamp(-eps, eps)
        delta.grad.zero_()
    return delta.detach()


torch.manual_seed(202)
centres = torch.randn(4, 10)
model = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 4))
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for step in range(40):
    y = torch.randint(4, (48,))
    x = centres[y] + 0.8 * torch.randn(48, 10)
    model.eval()
    delta = perturb(model, x, y)
    model.train()
    loss = F.cross_entropy(model(x + delta), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().double().abs().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
