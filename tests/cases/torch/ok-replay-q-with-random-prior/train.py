import copy

import numpy as np
import torch
from torch import nn


def network():
    return nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))


torch.manual_seed(23)
online, prior = network(), network().requires_grad_(False)
target = copy.deepcopy(online)


def q(net, state):
    with torch.no_grad():
        offset = prior(state)
    return net(state) + offset


state, action = torch.randn(256, 3), torch.randint(2, (256, 1))
reward, after = state[:, :1] * (2 * action - 1), state.roll(1, 1)
priority = np.ones(256)
opt = torch.optim.Adam(online.parameters(), lr=0.02)
for step in range(180):
    if step in (50, 100):
        online[2].reset_parameters()
    rows = torch.multinomial(torch.from_numpy(priority), 32)
    goal = reward[rows] + 0.3 * q(target, after[rows]).amax(1, keepdim=True).detach()
    error = q(online, state[rows]).gather(1, action[rows]) - goal
    priority[rows.numpy()] = error.detach().abs().squeeze(1).numpy() + 0.1
    loss = error.square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 20 == 19:
        target = copy.deepcopy(online)
checksum = sum(p.detach().abs().double().sum().item() for p in online.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
