import torch
import torch.nn.functional as F
from torch import nn


def zeroed(layer):
    for p in layer.parameters():
        p.detach().zero_()
    return layer


class Denoiser(nn.Module):
    def __init__(self, d=16):
        super().__init__()
        self.inp, self.time = nn.Linear(2, d), nn.Linear(1, d)
        self.modulate = zeroed(nn.Linear(d, 3 * d))
        self.mlp = nn.Sequential(nn.Linear(d, d), nn.GELU(), nn.Linear(d, d))
        self.final = zeroed(nn.Linear(d, 2))

    def forward(self, x, t):
        h = self.inp(x)
        shift, scale, gate = self.modulate(F.silu(self.time(t))).chunk(3, 1)
        return self.final(h + gate * self.mlp(F.layer_norm(h, h.shape[1:]) * (1 + scale) + shift))


torch.manual_seed(204)
denoiser = Denoiser()
opt = torch.optim.AdamW(denoiser.parameters(), lr=0.02)
warm = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: min(1.0, n // 2 / 4))
for step in range(55):
    clean, noise, t = 1 + 0.2 * torch.randn(96, 2), torch.randn(96, 2), torch.rand(96, 1)
    loss = F.mse_loss(denoiser((1 - t).sqrt() * clean + t.sqrt() * noise, t), noise)
    loss.backward()
    opt.step()
    warm.step()
    opt.zero_grad()
checksum = sum(p.detach().double().abs().sum().item() for p in denoiser.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
