import torch
import torch.nn.functional as F
from torch import nn


torch.manual_seed(15)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
delta = torch.zeros(32, 8, requires_grad=True)
radius = 0.1
for batch in range(20):
    x = torch.randn(32, 8)
    y = (x[:, 0] + x[:, 1] > 0).long()
    for replay in range(4):
        loss = F.cross_entropy(model(x + delta), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
        delta.data = (delta.data + radius * delta.grad.sign()).clamp(-radius, radius)
        delta.grad.zero_()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
