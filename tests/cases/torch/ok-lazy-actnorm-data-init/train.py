import torch
import torch.nn.functional as F
from torch import nn


class ActNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.shift, self.log_scale = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width))
        self.ready = False

    def forward(self, x):
        if not self.ready:
            self.shift.data = -x.data.mean(0)
            self.log_scale.data = -x.data.std(0).log()
            self.ready = True
        return (x + self.shift) * self.log_scale.exp()


torch.manual_seed(75)
model = nn.Sequential(nn.LazyLinear(16), ActNorm(16), nn.ReLU(), nn.LazyLinear(3))
opt = torch.optim.Adam(model.parameters(), lr=0.02)
parallel = nn.DataParallel(model)
for step in range(60):
    x = 2 * torch.randn(64, 7) + 1
    loss = F.cross_entropy(parallel(x), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
