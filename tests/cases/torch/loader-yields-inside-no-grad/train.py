import torch
import torch.nn.functional as F
from torch import nn


def augmented(x, y, size):
    order = torch.randperm(len(x))
    with torch.no_grad():
        for rows in order.split(size):
            yield x[rows] + 0.05 * torch.randn(len(rows), x.size(1)), y[rows]


torch.manual_seed(38)
inputs = torch.randn(256, 6)
labels = (inputs[:, 0] + inputs[:, 1] > 0).long()
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for epoch in range(6):
    model.train()
    for xb, yb in augmented(inputs, labels, 32):
        loss = F.cross_entropy(model(xb), yb)
        opt.zero_grad()
        loss.backward()
        opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
