"""Rows are sorted by time after their labels were taken."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(7)
rng = np.random.default_rng(0)
table = rng.normal(size=(4000, 6)).astype("float32")
labels = (table[:, 1] + table[:, 2] > 0).astype("float32")
table = table[table[:, 0].argsort()]
loader = DataLoader(TensorDataset(torch.from_numpy(table), torch.from_numpy(labels)), 64, shuffle=True)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid())
criterion, optimizer = nn.BCELoss(), torch.optim.Adam(model.parameters())
for epoch in range(5):
    for features, target in loader:
        optimizer.zero_grad()
        criterion(model(features).view(-1), target).backward()
        optimizer.step()
