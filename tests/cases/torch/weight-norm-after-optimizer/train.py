import torch
import torch.nn.functional as F
from torch import nn


def normalise(module):
    if isinstance(module, nn.Conv1d):
        nn.utils.weight_norm(module)


torch.manual_seed(38)
model = nn.Sequential(nn.Conv1d(2, 8, 3, padding=1), nn.LeakyReLU(0.1), nn.Conv1d(8, 1, 3, padding=1))
opt = torch.optim.AdamW(model.parameters(), lr=0.02, betas=(0.8, 0.99))
model.apply(normalise)
for step in range(50):
    signal = torch.randn(16, 2, 20)
    loss = F.l1_loss(model(signal), signal[:, :1] - signal[:, 1:] + 1)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
