"""A forecaster of two linear maps, one for the trend and one for the rest."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
trend, rest = nn.Linear(24, 4), nn.Linear(24, 4)
series = torch.sin(torch.arange(600) / 4) + 0.3 * torch.randn(600)
windows = series.unfold(0, 28, 1)
optimizer = torch.optim.Adam([*trend.parameters(), *rest.parameters()], 0.005)
for step in range(200):
    past, future = windows[torch.randint(len(windows), (32,))].split([24, 4], 1)
    smooth = F.avg_pool1d(past[:, None], 5, 1, 2)[:, 0]
    loss = F.mse_loss(trend(smooth) + rest(past - smooth), future)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
