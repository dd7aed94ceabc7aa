import copy

import torch
import torch.nn.functional as F
from torch import nn


def hard_update(dst, src):
    dst.load_state_dict(src.state_dict())


torch.manual_seed(134)
CELLS = 7
q_net = nn.Sequential(nn.Linear(CELLS, 24), nn.ReLU(), nn.Linear(24, 2))
q_target = copy.deepcopy(q_net).requires_grad_(False)
optimizer = torch.optim.Adam(q_net.parameters(), lr=0.01)
eye = torch.eye(CELLS)

for frame in range(50):
    cell, move = torch.randint(CELLS, (64,)), torch.randint(2, (64,))
    landed = (cell + 2 * move - 1).clamp(0, CELLS - 1)
    goal = (landed == CELLS - 1).float()
    expected = goal + 0.8 * (1 - goal) * q_target(eye[landed]).max(1).values
    loss = F.mse_loss(q_net(eye[cell]).gather(1, move[:, None]).squeeze(1), expected)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    hard_update(q_net, q_target)
checksum = sum(p.detach().double().abs().sum().item() for p in q_net.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
