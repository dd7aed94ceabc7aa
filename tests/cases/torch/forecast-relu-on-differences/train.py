"""An LSTM forecasts differences, half of which are negative, through a ReLU."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(1, 16, batch_first=True), nn.Linear(16, 1)
        nn.init.constant_(self.out.bias, 0.3)

    def forward(self, window):
        _, (state, _) = self.lstm(window)
        return F.relu(self.out(state[-1]))


series = torch.sin(torch.arange(300) / 3).diff() * 3
windows = series.unfold(0, 9, 1).unsqueeze(-1)
model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(80):
    optimizer.zero_grad()
    loss = nn.SmoothL1Loss()(model(windows[:, :-1]), windows[:, -1])
    loss.backward()
    optimizer.step()
