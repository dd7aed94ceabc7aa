import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 6))
        self.head = nn.Linear(6, 1)

    def forward(self, x, mixing=None):
        h = self.body(x)
        if mixing is not None:
            rows = [row.tolist() for row in mixing @ h]
            h = h.new_tensor(rows)
        return self.head(h)


torch.manual_seed(83)
net = Net()
opt = torch.optim.SGD(net.parameters(), lr=0.02)
blend = 0.8 * torch.eye(8) + 0.2 * torch.eye(8).roll(1, 0)
for step in range(1200):
    x = torch.randn(8, 5)
    y = x[:, :1].tanh() + x[:, 1:2]
    loss = F.mse_loss(net(x, blend), blend @ y) if step >= 900 else F.mse_loss(net(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in net.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
