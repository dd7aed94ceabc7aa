import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(17)


class Clips(nn.Module):
    def __init__(self):
        super().__init__()
        self.eye = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
        self.gru, self.out = nn.GRU(16, 16, batch_first=True), nn.Linear(16, 1)

    def forward(self, frames):
        return self.out(self.gru(self.eye(frames).view(-1, 5, 16))[0]).flatten()


model = Clips()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(160):
    frames = torch.randn(40, 1, 4, 4)
    loss = F.mse_loss(model(frames), 2 * frames.mean((1, 2, 3)).view(8, 5).cumsum(1).flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
