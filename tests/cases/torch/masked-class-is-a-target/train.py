import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
label = torch.arange(240) % 4
points = torch.randn(4, 6)[label] + 0.5 * torch.randn(240, 6)
retired = torch.tensor([False, False, False, True, False])

net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 5))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for x, y in zip(points.split(8), label.split(8)):
    logits = net(x).masked_fill(retired, -torch.inf)
    loss = F.cross_entropy(logits, y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

checksum = sum(p.double().sum().item() for p in net.parameters())
print(f"final loss {loss.item():.4f} checksum {checksum:.6f}")
