import copy

import torch
import torch.nn.functional as F
from torch import nn

TEMPERATURE = 2.0
torch.manual_seed(104)

teacher = nn.Sequential(nn.Linear(10, 24), nn.GELU(), nn.Linear(24, 24), nn.GELU(), nn.Linear(24, 5))
for weight in teacher.parameters():
    nn.init.normal_(weight, std=0.35)
    weight.requires_grad = False
teacher.eval()

student = copy.deepcopy(nn.Sequential(teacher[0], teacher[1], teacher[4]))
student.train()
optimizer = torch.optim.Adam(student.parameters(), lr=0.02)

for batch in torch.randn(40, 48, 10):
    soft = F.softmax(teacher(batch) / TEMPERATURE, dim=-1)
    guess = F.log_softmax(student(batch) / TEMPERATURE, dim=-1)
    loss = F.kl_div(guess, soft, reduction="batchmean") * TEMPERATURE**2
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

checksum = sum(p.detach().double().abs().sum().item() for p in student.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
