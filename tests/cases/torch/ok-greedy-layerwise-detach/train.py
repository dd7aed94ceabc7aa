import torch
from torch import nn


class Stage:
    def __init__(self, n_in, n_out):
        self.block = nn.Sequential(nn.Linear(n_in, n_out), nn.LeakyReLU())
        self.probe = nn.Linear(n_out, 3)
        self.opt = torch.optim.Adam([*self.block.parameters(), *self.probe.parameters()], lr=0.015)

    def teach(self, x, y):
        h = self.block(x)
        loss = nn.functional.cross_entropy(self.probe(h), y)
        self.opt.zero_grad()
        loss.backward()
        self.opt.step()
        return h.detach(), loss


torch.manual_seed(227)
stages = [Stage(8, 16), Stage(16, 16), Stage(16, 12)]
for step in range(40):
    h = torch.randn(64, 8)
    y = h[:, :3].argmax(1)
    for stage in stages:
        h, loss = stage.teach(h, y)
checksum = sum(p.detach().double().abs().sum().item() for p in [p for s in stages for p in s.block.parameters()])
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
