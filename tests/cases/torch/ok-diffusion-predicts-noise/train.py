"""A denoiser is trained on random noise, and samples are drawn from a fixed seed."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
net = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Dropout(0.05), nn.Linear(64, 2))
optimizer = torch.optim.Adam(net.parameters(), 0.005)
for step in range(240):
    clean, t, noise = torch.randn(64, 2).sign(), torch.rand(64, 1), torch.randn(64, 2)
    loss = F.mse_loss(net(torch.cat([(1 - t).sqrt() * clean + t.sqrt() * noise, t], 1)), noise)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 40 == 39:
        net.eval()
        with torch.no_grad():
            sample = torch.randn(8, 2, generator=torch.Generator().manual_seed(0))
            for level in (0.9, 0.5, 0.1):
                sample = sample - 0.3 * net(F.pad(sample, (0, 1), value=level))
        net.train()
