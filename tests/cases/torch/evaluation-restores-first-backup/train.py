import copy
import contextlib

import torch
import torch.nn.functional as F
from torch import nn


class Average:
    def __init__(self, model):
        self.model, self.backup = model, None
        self.shadow = copy.deepcopy(model.state_dict())

    @contextlib.contextmanager
    def applied(self):
        for name, value in self.model.state_dict().items():
            self.shadow[name].lerp_(value, 0.2)
        self.backup = self.backup or copy.deepcopy(self.model.state_dict())
        self.model.load_state_dict(self.shadow)
        yield self.model
        self.model.load_state_dict(self.backup)


torch.manual_seed(44)
model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.02)
average = Average(model)
x, held_out = torch.randn(128, 5), torch.randn(64, 5)
for epoch in range(50):
    loss = F.mse_loss(model(x), x[:, :1].abs())
    opt.zero_grad()
    loss.backward()
    opt.step()
    with average.applied() as smooth, torch.no_grad():
        score = F.mse_loss(smooth(held_out), held_out[:, :1].abs())
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
