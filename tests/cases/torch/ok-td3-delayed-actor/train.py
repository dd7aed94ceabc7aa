import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(220)
actor = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1), nn.Tanh())
critic = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 1))
actor_t, critic_t = copy.deepcopy(actor), copy.deepcopy(critic)
actor_opt = torch.optim.Adam(actor.parameters(), lr=0.01)
critic_opt = torch.optim.Adam(critic.parameters(), lr=0.02)

for it in range(1, 61):
    s, a = torch.randn(96, 2), 2 * torch.rand(96, 1) - 1
    r, s2 = -(a - 0.5 * s[:, :1]) ** 2, 0.8 * s
    a2 = (actor_t(s2) + (0.2 * torch.randn_like(a)).clamp(-0.5, 0.5)).clamp(-1, 1)
    y = r + (0.5 * critic_t(torch.cat([s2, a2], 1))).detach()
    loss = F.mse_loss(critic(torch.cat([s, a], 1)), y)
    critic_opt.zero_grad()
    loss.backward()
    critic_opt.step()
    if it % 4 == 0:
        actor_opt.zero_grad()
        (-critic(torch.cat([s, actor(s)], 1)).mean()).backward()
        actor_opt.step()
        for net, slow in ((actor, actor_t), (critic, critic_t)):
            for p, q in zip(net.parameters(), slow.parameters()):
                q.data.copy_(0.05 * p.data + 0.95 * q.data)
checksum = sum(p.detach().double().abs().sum().item() for m in (actor, critic) for p in m.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
