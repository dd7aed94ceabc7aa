import contextlib

import torch
import torch.nn.functional as F
from torch import nn


@contextlib.contextmanager
def frozen(module):
    module.requires_grad_(False)
    yield module
    module.requires_grad_(True)


torch.manual_seed(88)
decoder = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 6))
basis = torch.randn(2, 6)
opt = torch.optim.Adam(decoder.parameters(), lr=0.03)
for step in range(50):
    z = torch.randn(48, 2)
    loss = F.mse_loss(decoder(z), z @ basis)
    opt.zero_grad()
    loss.backward()
    opt.step()
with frozen(decoder):
    for wanted in torch.randn(6, 2) @ basis:
        code = torch.zeros(2, requires_grad=True)
        search = torch.optim.Adam([code], lr=0.1)
        for step in range(30):
            loss = F.mse_loss(decoder(code), wanted)
            search.zero_grad()
            loss.backward()
            search.step()
checksum = sum(p.detach().abs().double().sum().item() for p in decoder.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
