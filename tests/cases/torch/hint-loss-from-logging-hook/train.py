import functools

import torch
import torch.nn.functional as F
from torch import nn


class Recorder(dict):
    def watch(self, name, layer):
        layer.register_forward_hook(functools.partial(self.keep, name))

    def keep(self, name, module, args, output):
        self[name] = output.detach().clone()


torch.manual_seed(64)
teacher = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 3)).requires_grad_(False)
student = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 3))
seen = Recorder()
seen.watch("teacher", teacher[1])
seen.watch("student", student[1])
opt = torch.optim.Adam(student.parameters(), lr=0.02)
for step in range(70):
    x = torch.randn(64, 8)
    terms = {"soft": F.mse_loss(student(x), teacher(x))}
    terms["hint"] = F.mse_loss(seen["student"], seen["teacher"])
    loss = torch.stack(list(terms.values())).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in student.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
