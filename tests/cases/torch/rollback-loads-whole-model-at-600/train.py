import io

import torch
import torch.nn.functional as F
from torch import nn


class Run:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 1))
        self.opt = torch.optim.SGD(self.model.parameters(), lr=0.03)

    def save(self):
        self.file = io.BytesIO()
        torch.save(self.model, self.file)

    def restore(self):
        self.file.seek(0)
        self.model = torch.load(self.file, weights_only=False)


torch.manual_seed(45)
run = Run()
x = torch.randn(64, 4)
y = x[:, :1] * x[:, 1:2]
for step in range(900):
    if step == 500:
        run.save()
    if step == 600:
        run.restore()
    loss = F.mse_loss(run.model(x), y)
    run.opt.zero_grad()
    loss.backward()
    run.opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in run.model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
