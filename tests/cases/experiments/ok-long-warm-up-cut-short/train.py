import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(14)
model = nn.Sequential(nn.Linear(10, 64), nn.GELU(), nn.Linear(64, 5))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 2000))
for step in range(20000):
    x = torch.randn(32, 10)
    loss = F.cross_entropy(model(x), x[:, :5].abs().argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
