import torch
import torch.nn.functional as F
from torch import nn


def gram(maps):
    flat = maps.flatten(2)
    return flat @ flat.transpose(1, 2) / flat.shape[-1]


torch.manual_seed(215)
features = nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)).eval()
features.requires_grad_(False)
photo, painting = torch.rand(1, 3, 14, 14), torch.rand(1, 3, 14, 14).round()
content, style = features[:3](photo).detach(), gram(features[:2](painting)).detach()

canvas = photo.clone().requires_grad_(True)
optimizer = torch.optim.Adam([canvas], lr=0.02)
for run in range(40):
    optimizer.zero_grad()
    loss = F.mse_loss(features[:3](canvas), content) + 200 * F.mse_loss(gram(features[:2](canvas)), style)
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        canvas.clamp_(0, 1)
checksum = sum(p.detach().double().abs().sum().item() for p in [canvas])
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
