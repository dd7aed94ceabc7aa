import torch
from torch import nn


class Tracker(nn.Module):
    def __init__(self, width=12):
        super().__init__()
        self.h0 = nn.Parameter(torch.zeros(1, 1, width))
        self.c0 = nn.Parameter(torch.zeros(1, 1, width))
        self.lstm = nn.LSTM(1, width)
        self.out = nn.Linear(width, 1)

    def begin(self, batch):
        return self.h0.repeat(1, batch, 1), self.c0.repeat(1, batch, 1)

    def forward(self, x, state):
        y, state = self.lstm(x, state)
        return self.out(y), state


torch.manual_seed(203)
wave = torch.sin(0.4 * torch.arange(109.0).view(-1, 1, 1) + torch.rand(1, 8, 1))
tracker = Tracker()
opt = torch.optim.Adam(tracker.parameters(), lr=0.02)
for epoch in range(3):
    state = tracker.begin(8)
    for x, y in zip(wave[:-1].split(6), wave[1:].split(6)):
        guess, state = tracker(x, state)
        loss = nn.functional.mse_loss(guess, y)
        opt.zero_grad()
        loss.backward()
        opt.step()
        state = tuple(s.data for s in state)
checksum = sum(p.detach().double().abs().sum().item() for p in tracker.parameters())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
