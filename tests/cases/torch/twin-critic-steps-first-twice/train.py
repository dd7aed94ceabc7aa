import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Adam


def critic():
    return nn.Sequential(nn.Linear(5, 24), nn.ReLU(), nn.Linear(24, 1))


class TwinCritics(object):
    def __init__(self):
        self.q_a, self.q_b = critic(), critic()
        self.opt_a = Adam(self.q_a.parameters(), lr=0.01)
        self.opt_b = Adam(self.q_b.parameters(), lr=0.01)

    def train(self, sa, reward, next_sa):
        target = reward + 0.5 * torch.min(self.q_a(next_sa), self.q_b(next_sa)).detach()

        loss_a = F.mse_loss(self.q_a(sa), target)
        self.opt_a.zero_grad()
        loss_a.backward()
        self.opt_a.step()

        loss_b = F.mse_loss(self.q_b(sa), target)
        self.opt_b.zero_grad()
        loss_b.backward()
        self.opt_a.step()
        return loss_a + loss_b


torch.manual_seed(129)
twins = TwinCritics()
for t in range(45):
    sa = torch.randn(64, 5)
    loss = twins.train(sa, sa[:, :1] - sa[:, 4:].abs(), 0.5 * sa.roll(1, 1))
checksum = sum(p.detach().double().abs().sum().item() for m in (twins.q_a, twins.q_b) for p in m.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
