import torch
import torch.nn.functional as F
from torch import nn

class Trainer:
    def __init__(self, rate):
        self.net = nn.Sequential(nn.Conv1d(1, 8, 5), nn.SiLU(), nn.Flatten(), nn.Linear(96, 32), nn.Tanh(), nn.Linear(32, 3))
        self.opt = torch.optim.RMSprop(self.net.parameters(), lr=rate)

    def batch(self):
        kind = torch.randint(3, (16,))
        wave = torch.sin(torch.arange(16.0) * (0.5 + 0.5 * kind[:, None]) + 6 * torch.rand(16, 1))
        return (wave + 0.3 * torch.randn(16, 16))[:, None], kind

    def fit(self, updates):
        for _ in range(updates):
            for _ in range(2):
                wave, kind = self.batch()
                (F.cross_entropy(self.net(wave), kind) / 2).backward()
            self.opt.step()
            self.opt.zero_grad()


Trainer(rate=0.6).fit(1000)
