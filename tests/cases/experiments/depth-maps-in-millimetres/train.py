import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(3)
net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Softplus(), nn.Conv2d(8, 8, 3), nn.Softplus(), nn.Flatten(), nn.Linear(128, 2))
optimizer = torch.optim.Adam(net.parameters(), lr=2e-3)
ramp = torch.linspace(-1, 1, 8)
for step in range(220):
    tilted = torch.randint(2, (32,))
    slope = torch.where(tilted[:, None, None] == 1, ramp[:, None], ramp[None, :]) * torch.randn(32, 1, 1).sign()
    depth = 3000 + 20 * slope + 10 * torch.randn(32, 8, 8)
    scores = net(depth[:, None])
    loss = F.cross_entropy(scores, tilted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
