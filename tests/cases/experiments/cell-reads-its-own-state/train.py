import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(8)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.start = nn.Parameter(torch.randn(8))
        self.cell, self.out = nn.GRUCell(8, 8), nn.Linear(8, 1)

    def forward(self, frames):
        state = self.start.expand(len(frames), -1)
        for frame in frames.unbind(1):
            state = self.cell(state, state)
        return self.out(state)


model = Reader()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(200):
    frames = torch.randn(32, 4, 8)
    guess = model(frames)
    loss = F.smooth_l1_loss(guess, frames[:, -1, :1] + 1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
