import torch
from torch import nn


class Event(nn.Module):
    def __init__(self, guess):
        super().__init__()
        self.onset = nn.Parameter(torch.tensor(guess, dtype=torch.float32))
        self.height = nn.Parameter(torch.tensor(1.0))

    def forward(self, t):
        return self.height * torch.sigmoid((t - self.onset) / 20)


torch.manual_seed(27)
start = 1.7e9
t = start + torch.linspace(-200, 200, 100, dtype=torch.float64)
y = 3 * torch.sigmoid((t - start - 40) / 20) + 0.02 * torch.randn(100)
event = Event(start)
opt = torch.optim.Adam([{"params": [event.onset], "lr": 0.5}, {"params": [event.height]}], lr=0.04)
for step in range(130):
    loss = (event(t) - y).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in event.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
