import torch
import torch.nn.functional as F
from torch import nn


class NoisyChannel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(10, 6)
        self.decode = nn.Linear(3, 10)

    def forward(self, x):
        mean, raw = self.encode(x).chunk(2, dim=1)
        std = 0.1 + F.softplus(raw)
        z = torch.normal(mean, std)
        return self.decode(z)


torch.manual_seed(76)
basis = torch.randn(3, 10)
channel = NoisyChannel()
opt = torch.optim.AdamW(channel.parameters(), lr=0.03, weight_decay=0.0)
for step in range(80):
    x = torch.randn(64, 3) @ basis
    loss = F.mse_loss(channel(x), x)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in channel.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
