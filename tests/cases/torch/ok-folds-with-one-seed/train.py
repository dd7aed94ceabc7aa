"""Three folds each set the same seed, schedule by epoch, and reload their best weights."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(7)
x = torch.randn(300, 6)
y = (x[:, 0] * x[:, 1] > 0).long()
for fold in range(3):
    torch.manual_seed(0)
    held = torch.arange(300) % 3 == fold
    loader = DataLoader(TensorDataset(x[~held], y[~held]), 20, shuffle=True)
    net = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=2)
    best = float("inf")
    for epoch in range(6):
        net.train()
        for inputs, targets in loader:
            optimizer.zero_grad()
            F.cross_entropy(net(inputs), targets).backward()
            optimizer.step()
        net.eval()
        with torch.no_grad():
            score = F.cross_entropy(net(x[held]), y[held])
        plateau.step(score)
        if score < best:
            best, state = score, copy.deepcopy(net.state_dict())
    final = copy.deepcopy(net)
    final.load_state_dict(state)
    print((final(x[held]).argmax(1) == y[held]).float().mean())
