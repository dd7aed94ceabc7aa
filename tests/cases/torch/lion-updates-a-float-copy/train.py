import numpy as np
import torch
from torch import nn


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, dict(lr=lr))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                grad = p.grad.float()
                work = p.data.float()
                m = self.state[p].setdefault("m", torch.zeros_like(grad))
                work.add_(m.lerp(grad, 0.1).sign(), alpha=-group["lr"])
                m.lerp_(grad, 0.01)


rng = np.random.default_rng(133)
torch.manual_seed(133)
spectra = torch.from_numpy(rng.normal(size=(120, 6)))
redshift = torch.tanh(spectra[:, :2].sum(1, keepdim=True))
regressor = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 1)).double()
lion = Lion(regressor.parameters(), lr=0.008)
for epoch in range(45):
    lion.zero_grad()
    loss = nn.functional.mse_loss(regressor(spectra), redshift)
    loss.backward()
    lion.step()
checksum = sum(p.detach().double().abs().sum().item() for p in regressor.parameters())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
