import torch
import torch.nn.functional as F
from torch import nn


class Quantiser(nn.Module):
    def __init__(self, codes, dim):
        super().__init__()
        self.book = nn.Embedding(codes, dim)
        self.register_buffer("count", torch.ones(codes))
        self.register_buffer("total", self.book.weight.data.clone())

    def forward(self, z):
        chosen = F.one_hot(torch.cdist(z, self.book.weight).argmin(1), len(self.count)).float()
        q = (chosen @ self.book.weight).detach()
        self.count.lerp_(chosen.sum(0), 0.1)
        self.total.lerp_(chosen.T @ z.detach(), 0.1)
        self.book.weight.data = self.total / (self.count[:, None] + 1e-5)
        return z + (q - z).detach(), F.mse_loss(z, q)


torch.manual_seed(206)
sounds = torch.randn(5, 10)
codec = nn.ModuleDict(dict(enc=nn.Linear(10, 3), vq=Quantiser(12, 3), dec=nn.Linear(3, 10)))
opt = torch.optim.Adam(codec.parameters(), lr=0.02)
for step in range(50):
    x = sounds[torch.randint(5, (64,))] + 0.1 * torch.randn(64, 10)
    q, commitment = codec.vq(codec.enc(x))
    loss = F.mse_loss(codec.dec(q), x) + 0.25 * commitment
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().double().abs().sum().item() for p in codec.parameters())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
