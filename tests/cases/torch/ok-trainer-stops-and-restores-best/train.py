import math

import torch
from torch import nn
from engine import Trainer


class RewindOnPlateau:
    def __init__(self):
        self.best, self.state, self.wait, self.drops = math.inf, None, 0, 0

    def __call__(self, trainer, score):
        self.wait += 1
        if score < self.best:
            live = trainer.model.state_dict()
            self.best, self.wait, self.state = score, 0, {k: v.clone() for k, v in live.items()}
        elif self.wait == 2:
            trainer.model.load_state_dict(self.state)
            trainer.opt.param_groups[0]["lr"] *= 0.1
            self.wait, self.drops = 0, self.drops + 1
        return self.drops == 5


torch.manual_seed(17)
x = torch.randn(128, 6)
y = x[:, :1] + 0.4 * torch.randn(128, 1)
model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 1))
loss = Trainer(model, RewindOnPlateau()).fit((x[:48], y[:48]), (x[48:], y[48:]))
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
