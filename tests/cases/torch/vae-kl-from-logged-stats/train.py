import torch
from torch import nn
from torch.distributions import Normal, kl_divergence


class VAE(nn.Module):
    def __init__(self, dim=12, latent=3):
        super().__init__()
        self.enc = nn.Sequential(nn.Linear(dim, 20), nn.ELU(), nn.Linear(20, 2 * latent))
        self.dec = nn.Sequential(nn.Linear(latent, 20), nn.ELU(), nn.Linear(20, dim))

    def forward(self, x):
        loc, raw = self.enc(x).chunk(2, -1)
        posterior = Normal(loc, nn.functional.softplus(raw) + 1e-4)
        terms = {"kl": kl_divergence(posterior, Normal(0.0, 1.0)).sum(-1).mean(), "spread": posterior.scale.mean()}
        self.stats = {key: value.detach() for key, value in terms.items()}
        return self.dec(posterior.rsample())


torch.manual_seed(113)
data = torch.randn(400, 3) @ torch.randn(3, 12)
vae = VAE()
opt = torch.optim.Adam(vae.parameters(), lr=0.015)
for epoch in range(10):
    for x in data[torch.randperm(400)].split(80):
        reconstruction = (vae(x) - x).pow(2).sum(-1).mean()
        loss = reconstruction + 0.5 * vae.stats["kl"]
        opt.zero_grad()
        loss.backward()
        opt.step()
    print(epoch, {key: round(value.item(), 3) for key, value in vae.stats.items()})
checksum = sum(p.detach().double().abs().sum().item() for p in vae.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
