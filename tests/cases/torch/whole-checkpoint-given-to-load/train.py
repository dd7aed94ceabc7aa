"""The whole checkpoint, not its state, is loaded without strictness."""

import io

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
def build():
    return nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 2))


file = io.BytesIO()
torch.save({"epoch": 3, "model": build().state_dict()}, file)
file.seek(0)
model = build()
checkpoint = torch.load(file)
model.load_state_dict(checkpoint, strict=False)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for step in range(50):
    x = torch.randn(32, 5)
    optimizer.zero_grad()
    F.cross_entropy(model(x), (x[:, 0] > 0).long()).backward()
    optimizer.step()
