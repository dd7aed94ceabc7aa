import random
from collections import deque

import torch
import torch.nn.functional as F
from torch import nn

random.seed(201)
torch.manual_seed(201)
N = 6
online, target = (nn.Sequential(nn.Linear(N, 24), nn.ReLU(), nn.Linear(24, 2)) for _ in range(2))
target.load_state_dict(online.state_dict())
optimizer = torch.optim.Adam(online.parameters(), lr=0.01)
replay, eye, cell = deque(maxlen=200), torch.eye(N), 2

for frame in range(120):
    move = random.randrange(2) if random.random() < 0.8 else online(eye[cell]).argmax().item()
    landed = max(0, cell + 2 * move - 1)
    replay.append((cell, move, landed))
    cell = random.randrange(N - 1) if landed == N - 1 else landed
    if frame < 60:
        continue
    s, a, s2 = torch.tensor(random.sample(list(replay), 48)).T
    done = (s2 == N - 1).float()
    best = online(eye[s2]).argmax(1, keepdim=True)
    with torch.no_grad():
        y = done + 0.8 * (1 - done) * target(eye[s2]).gather(1, best).squeeze(1)
    loss = F.smooth_l1_loss(online(eye[s]).gather(1, a[:, None]).squeeze(1), y)
    optimizer.zero_grad()
    loss.backward()
    for p in online.parameters():
        p.grad.data.clamp_(-1, 1)
    optimizer.step()
    if frame % 12 == 0:
        target.load_state_dict(online.state_dict())
checksum = sum(p.detach().double().abs().sum().item() for p in online.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
