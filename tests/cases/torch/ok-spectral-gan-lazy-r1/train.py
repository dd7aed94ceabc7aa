import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm


torch.manual_seed(72)
maker = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
judge = nn.Sequential(spectral_norm(nn.Linear(2, 16)), nn.Softplus(), spectral_norm(nn.Linear(16, 1)))
maker_opt = torch.optim.Adam(maker.parameters(), lr=0.01, betas=(0.0, 0.9))
judge_opt = torch.optim.Adam(judge.parameters(), lr=0.02, betas=(0.0, 0.9))
for step in range(80):
    real = 2 + 0.3 * torch.randn(48, 2)
    fake = maker(torch.randn(48, 3))
    loss = F.relu(1 - judge(real)).mean() + F.relu(1 + judge(fake.detach())).mean()
    judge_opt.zero_grad()
    loss.backward()
    judge_opt.step()
    if step % 4 == 0:
        score = judge(real.requires_grad_())
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        penalty = 0.1 * slope.square().sum(1).mean() + 0 * score.sum()
        judge_opt.zero_grad()
        penalty.backward()
        judge_opt.step()
    maker_opt.zero_grad()
    (-judge(fake).mean()).backward(inputs=list(maker.parameters()))
    maker_opt.step()
print(f"sample mean {fake.mean():.3f}")
checksum = sum(p.detach().abs().double().sum().item() for p in maker.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
