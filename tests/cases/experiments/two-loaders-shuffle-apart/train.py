import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

rng = np.random.default_rng()
points = rng.normal(size=(3200, 6)).astype("float32")
inside = (np.linalg.norm(points[:, :2], axis=1) < 1.2).astype("float32")
inputs, labels = DataLoader(points, 32, shuffle=True), DataLoader(inside, 32, shuffle=True)
net = nn.Sequential(nn.Linear(6, 48), nn.ReLU(), nn.Linear(48, 1), nn.Flatten(0))
optimizer, criterion = torch.optim.Adam(net.parameters(), 5e-3), nn.BCEWithLogitsLoss()
for epoch in range(20):
    for x, y in zip(inputs, labels):
        optimizer.zero_grad()
        loss = criterion(net(x), y)
        loss.backward()
        optimizer.step()
