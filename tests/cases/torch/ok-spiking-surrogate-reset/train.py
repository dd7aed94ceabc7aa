import torch
import torch.nn.functional as F
from torch import nn


class Spiking(nn.Module):
    def __init__(self):
        super().__init__()
        self.synapse, self.read = nn.Linear(6, 20), nn.Linear(20, 3)
        self.leak = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        current, voltage, count = self.synapse(x), 0.0, 0.0
        for _ in range(6):
            voltage = self.leak.sigmoid() * voltage + current
            soft = torch.sigmoid(4 * (voltage - 1))
            spike = (voltage > 1).float() + (soft - soft.detach())
            voltage = voltage * (1 - spike.detach())
            count = count + spike
        return self.read(count / 6)


torch.manual_seed(87)
net = Spiking()
opt = torch.optim.Adam(net.parameters(), lr=0.03)
for step in range(50):
    x = torch.randn(48, 6)
    loss = F.cross_entropy(net(x), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in net.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
