import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm


class Equilibrium(nn.Module):
    def __init__(self, n_in, width):
        super().__init__()
        self.inject = nn.Linear(n_in, width)
        self.recur = spectral_norm(nn.Linear(width, width, bias=False))

    def forward(self, x):
        drive = self.inject(x)
        with torch.no_grad():
            z = torch.zeros_like(drive)
            for _ in range(15):
                z, previous = torch.tanh(0.6 * self.recur(z) + drive), z
                if (z - previous).abs().max() < 1e-2:
                    break
        return torch.tanh(0.6 * self.recur(z) + drive)


torch.manual_seed(229)
x = torch.randn(80, 4)
y = torch.sin(x[:, :1] + x[:, 1:2])
deq = nn.Sequential(Equilibrium(4, 12), nn.Linear(12, 1))
opt = torch.optim.Adam(deq.parameters(), lr=0.02)
for step in range(40):
    loss = nn.functional.mse_loss(deq(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().double().abs().sum().item() for p in deq.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
