import torch
import torch.nn.functional as F
from torch import nn


class Binned(nn.Module):
    def __init__(self, bins):
        super().__init__()
        self.edges = nn.Parameter(torch.linspace(-1, 1, bins - 1))
        self.jumps = nn.Parameter(0.1 * torch.randn(bins))

    def forward(self, x):
        which = torch.bucketize(x, self.edges)
        return self.jumps.cumsum(0)[which]


torch.manual_seed(21)
model = Binned(5)
opt = torch.optim.Adagrad(model.parameters(), lr=0.3)
for step in range(100):
    x = 1.5 * torch.randn(128)
    y = (x > 0.1).float() + 2 * (x > 1.6).float()
    loss = F.mse_loss(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
