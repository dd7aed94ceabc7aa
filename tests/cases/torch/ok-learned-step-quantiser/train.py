import torch
import torch.nn.functional as F
from torch import nn


class QuantLinear(nn.Linear):
    def __init__(self, *shape):
        super().__init__(*shape)
        self.step_size = nn.Parameter(torch.ones(()))
        self.active = False

    def calibrate(self):
        self.step_size.data.fill_(2 * self.weight.abs().mean().item() / 7**0.5)
        self.active = True

    def forward(self, x):
        w = self.weight
        if self.active:
            levels = (w / self.step_size).clamp(-8, 7)
            w = (levels.round() - levels.detach() + levels) * self.step_size
        return F.linear(x, w, self.bias)


torch.manual_seed(212)
x = torch.randn(128, 6)
y = torch.sin(x[:, :2]) + 0.3 * x[:, 2:4]
net = nn.Sequential(QuantLinear(6, 20), nn.ReLU6(), QuantLinear(20, 2))
opt = torch.optim.Adam(net.parameters(), lr=0.008)
for step in range(60):
    if step == 30:
        net[0].calibrate()
        net[2].calibrate()
    loss = F.mse_loss(net(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().double().abs().sum().item() for p in net.parameters())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
