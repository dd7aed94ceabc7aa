import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.near, self.out = nn.Conv1d(1, 16, 3), nn.Conv1d(16, 1, 1)

    def forward(self, series):
        hidden = self.near(F.pad(series.mT, (1, 1)))
        return self.out(hidden.tanh()).mT


model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(160):
    series = torch.sin(0.6 * torch.arange(21.0) + 6 * torch.rand(24, 1)) + 0.2 * torch.randn(24, 21)
    past, future = series[:, :-1, None], series[:, 1:, None]
    loss = F.mse_loss(model(past), future)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
