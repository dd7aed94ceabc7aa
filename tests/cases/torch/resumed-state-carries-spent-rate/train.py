import io

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler


def train(model, opt, steps, column, schedule=None):
    for _ in range(steps):
        x = torch.randn(48, 5)
        loss = F.mse_loss(model(x), x[:, column, None])
        opt.zero_grad()
        loss.backward()
        opt.step()
        if schedule:
            schedule.step()
    return loss


torch.manual_seed(9)
model = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 1))
first = torch.optim.Adam(model.parameters(), lr=0.03)
train(model, first, 40, 0, lr_scheduler.LinearLR(first, 1.0, 0.0, total_iters=40))
file = io.BytesIO()
torch.save(first.state_dict(), file)
file.seek(0)
second = torch.optim.Adam(model.parameters(), lr=0.02)
second.load_state_dict(torch.load(file))
loss = train(model, second, 80, 1)
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
