import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils


class Learner:
    def __init__(self, net):
        self.net = net
        self.model = swa_utils.AveragedModel(net, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
        self.opt = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.5)

    def update(self, x, y):
        loss = F.mse_loss(self.net(x), y)
        self.opt.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.opt.step()
        self.model.update_parameters(self.net)
        return loss


torch.manual_seed(42)
learner = Learner(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1)))
for step in range(80):
    x = torch.randn(48, 6)
    loss = learner.update(x, 3 * x[:, :1])
checksum = sum(p.detach().abs().double().sum().item() for p in learner.model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
