import torch
from torch import nn

LENGTH = 24


def read_at(signal, where):
    left = where.long()
    return signal.gather(1, left)


class Glimpse(nn.Module):
    def __init__(self):
        super().__init__()
        self.locator = nn.Sequential(nn.Linear(LENGTH, 16), nn.Tanh(), nn.Linear(16, 3), nn.Sigmoid())
        self.decoder = nn.Sequential(nn.Linear(3, 16), nn.SiLU(), nn.Linear(16, 1))

    def forward(self, signal):
        where = self.locator(signal) * (LENGTH - 2)
        return self.decoder(read_at(signal, where))


torch.manual_seed(111)
grid = torch.arange(LENGTH).float()
height = 2 * torch.rand(128, 1)
pulses = height * torch.exp(-((grid - 6 - 12 * torch.rand(128, 1)) / 5) ** 2)
glimpse = Glimpse()
opt = torch.optim.Adamax(glimpse.parameters(), lr=0.02)
for _ in range(50):
    loss = nn.functional.mse_loss(glimpse(pulses), height)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().double().abs().sum().item() for p in glimpse.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
