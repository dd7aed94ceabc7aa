import torch
from torch import nn


def beta_at(step, cycle=20):
    return min(1.0, max(0, step % cycle - 5) / 10)


torch.manual_seed(221)
pixels = (torch.randn(256, 2) @ torch.randn(2, 16) > 0).float()
encode = nn.Sequential(nn.Linear(16, 20), nn.Softplus(), nn.Linear(20, 8))
decode = nn.Sequential(nn.Linear(4, 20), nn.Softplus(), nn.Linear(20, 16))
opt = torch.optim.Adam(list(encode.parameters()) + list(decode.parameters()), lr=0.02)

for step in range(60):
    x = pixels[torch.randint(256, (64,))]
    mu, logvar = encode(x).split(4, dim=1)
    std = logvar.mul(0.5).exp_()
    eps = std.data.new(std.size()).normal_()
    nll = nn.functional.binary_cross_entropy_with_logits(decode(mu + eps * std), x, reduction="sum") / 64
    kl = 0.5 * (mu**2 + logvar.exp() - 1 - logvar).mean(0)
    loss = nll + beta_at(step) * kl.clamp(min=1.0).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().double().abs().sum().item() for m in (encode, decode) for p in m.parameters())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
