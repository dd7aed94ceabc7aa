import torch
from torch import nn


torch.manual_seed(65)
actor = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
log_std = nn.Parameter(torch.zeros(1))
opt = torch.optim.Adam([*actor.parameters(), log_std], lr=0.015)


def policy(state):
    return torch.distributions.Normal(actor(state), log_std.exp())


for rollout in range(25):
    state = torch.randn(128, 3)
    with torch.inference_mode():
        action = policy(state).sample()
        old = policy(state).log_prob(action)
    action, old = action.clone(), old.clone()
    reward = -(action - state[:, :1]).square()
    advantage = (reward - reward.mean()) / reward.std()
    for epoch in range(6):
        log_ratio = policy(state).log_prob(action) - old
        loss = -torch.min(log_ratio.exp() * advantage, log_ratio.exp().clamp(0.8, 1.2) * advantage).mean()
        opt.zero_grad()
        loss.backward()
        if (log_ratio.exp() - 1 - log_ratio).mean() > 0.02:
            break
        opt.step()
print(f"reward {reward.mean():.3f}")
checksum = sum(p.detach().abs().double().sum().item() for p in actor.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
