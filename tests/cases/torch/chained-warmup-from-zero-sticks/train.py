import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler


class Warmup(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, steps):
        self.steps = steps
        super().__init__(optimizer)

    def get_lr(self):
        factor = min(1.0, self.last_epoch / self.steps)
        return [group["lr"] * factor for group in self.optimizer.param_groups]


torch.manual_seed(63)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
opt = torch.optim.AdamW(model.parameters(), lr=0.03)
warmup = Warmup(opt, 10)
schedule = lr_scheduler.ChainedScheduler([warmup, lr_scheduler.ExponentialLR(opt, 0.99)])
for step in range(70):
    x = torch.randn(64, 6)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    schedule.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
