import torch
from torch import nn

torch.manual_seed(18)
model = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
for step in range(280):
    x = torch.randn(128, 12)
    loss = (model(x)[:, 0] - (0.4 * x[:, 0] + torch.randn(128))).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
