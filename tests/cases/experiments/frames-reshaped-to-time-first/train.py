import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(6)


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift, self.gru, self.out = nn.Linear(3, 12), nn.GRU(12, 20), nn.Linear(20, 1)

    def forward(self, frames):
        batch, length, _ = frames.shape
        steps = self.lift(frames).reshape(length, batch, 12)
        return self.out(self.gru(steps)[1][0])


model = Tracker()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(160):
    frames = torch.randn(20, 6, 3)
    loss = F.mse_loss(model(frames), frames[:, :, :1].mean(1) * 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
