import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(20)
model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 3))
with torch.no_grad():
    model[0].weight[:6] = torch.cat([torch.eye(6)[:3], -torch.eye(6)[:3]])
    model[2].weight[:, :6] = 2 * torch.cat([torch.eye(3), -torch.eye(3)], 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
for step in range(5000):
    x = torch.randn(32, 6)
    loss = F.cross_entropy(model(x), (x[:, :3] + 0.3 * torch.randn(32, 3)).argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
