import torch
import torch.nn.functional as F
from torch import nn


def set_trainable(parameters, flag):
    for p in parameters:
        p.requires_grad_(flag)


torch.manual_seed(2)
maker = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
judge = nn.Sequential(nn.Linear(2, 16), nn.ELU(), nn.Linear(16, 1))
maker_opt = torch.optim.Adam(maker.parameters(), lr=0.01, betas=(0.5, 0.9))
judge_opt = torch.optim.Adam(judge.parameters(), lr=0.01, betas=(0.5, 0.9))
judge_weights = judge.parameters()
for step in range(80):
    real = 2 + 0.4 * torch.randn(64, 2)
    fake = maker(torch.randn(64, 3))
    judge_loss = F.softplus(-judge(real)).mean() + F.softplus(judge(fake.detach())).mean()
    judge_opt.zero_grad()
    judge_loss.backward()
    judge_opt.step()
    set_trainable(judge_weights, False)
    loss = F.softplus(-judge(fake)).mean()
    maker_opt.zero_grad()
    loss.backward()
    maker_opt.step()
    set_trainable(judge_weights, True)
print(f"mean sample {fake.mean().item():.3f}")
checksum = sum(p.detach().abs().double().sum().item() for p in maker.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
