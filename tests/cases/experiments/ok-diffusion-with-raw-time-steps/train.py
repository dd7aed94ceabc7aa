import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(15)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(10, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2))

    def forward(self, noisy, time):
        angles = time[:, None] * torch.tensor([0.001, 0.003, 0.01, 0.03])
        return self.net(torch.cat([noisy, angles.sin(), angles.cos()], 1))


model = Denoiser()
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
for step in range(3000):
    angle, time, noise = 6.28 * torch.rand(64), 1000 * torch.rand(64), torch.randn(64, 2)
    kept = (1 - time[:, None] / 1000).sqrt()
    noisy = kept * torch.stack([angle.cos(), angle.sin()], 1) + (1 - kept**2).sqrt() * noise
    loss = F.mse_loss(model(noisy, time), noise)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
