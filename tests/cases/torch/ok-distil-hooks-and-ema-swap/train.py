import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(236)
x = torch.randn(160, 8)
y = x[:, :4].argmax(1)
teacher = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
opt = torch.optim.Adam(teacher.parameters(), lr=0.03)
for _ in range(20):
    opt.zero_grad()
    F.cross_entropy(teacher(x), y).backward()
    opt.step()

student, bridge, seen = nn.Sequential(nn.Linear(8, 10), nn.ReLU(), nn.Linear(10, 4)), nn.Linear(10, 32), {}
teacher[1].register_forward_hook(lambda m, i, out: seen.update(teacher=out))
student[1].register_forward_hook(lambda m, i, out: seen.update(student=out))
opt = torch.optim.Adam([*student.parameters(), *bridge.parameters()], lr=0.03)
shadow = [p.detach().clone() for p in student.parameters()]

for step in range(40):
    with torch.no_grad():
        teacher(x)
    loss = F.cross_entropy(student(x), y) + F.mse_loss(bridge(seen["student"]), seen["teacher"])
    opt.zero_grad()
    loss.backward()
    opt.step()
    for s, p in zip(shadow, student.parameters()):
        s.lerp_(p.data, 0.2)
    if step % 8 == 7:
        backup = [p.data for p in student.parameters()]
        for s, p in zip(shadow, student.parameters()):
            p.data = s
        print(f"step {step} averaged accuracy {(student(x).argmax(1) == y).float().mean():.3f}")
        for b, p in zip(backup, student.parameters()):
            p.data = b
checksum = sum(p.detach().double().abs().sum().item() for p in student.parameters())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
