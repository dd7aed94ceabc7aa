import functools

import torch
from torch import nn


class FlowTrainer:
    def __init__(self, field, sampler):
        self.field, self.sampler = field, sampler

    @property
    def optimizer(self):
        return torch.optim.SGD(self.field.parameters(), lr=0.03, momentum=0.9)

    def step(self):
        end = self.sampler()
        start, t = torch.randn_like(end), torch.rand(len(end), 1)
        velocity = self.field(torch.cat([torch.lerp(start, end, t), t], 1))
        loss = (velocity - (end - start)).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss


torch.manual_seed(132)
field = nn.Sequential(nn.Linear(3, 32), nn.SiLU(), nn.Linear(32, 2))
trainer = FlowTrainer(field, functools.partial(torch.normal, 2.0, 0.3, (96, 2)))
for _ in range(50):
    loss = trainer.step()
checksum = sum(p.detach().double().abs().sum().item() for p in field.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
