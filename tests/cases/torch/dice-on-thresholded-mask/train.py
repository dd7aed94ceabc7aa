import torch
from torch import nn

from losses import DiceBCE


def scans(count, size=12):
    rows, cols = torch.meshgrid(torch.arange(size), torch.arange(size), indexing="ij")
    centre = torch.randint(3, size - 3, (2, count, 1, 1, 1))
    lesion = ((rows - centre[0]) ** 2 + (cols - centre[1]) ** 2 < 9).float()
    return lesion + 0.5 * torch.randn_like(lesion), lesion


torch.manual_seed(112)
segmenter = nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.PReLU(), nn.Conv2d(6, 1, 3, padding=1))
criterion = DiceBCE(dice_weight=0.7)
optimizer = torch.optim.Adam(segmenter.parameters(), lr=0.02)

for step in range(40):
    image, truth = scans(8)
    loss = criterion(segmenter(image), truth)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
checksum = sum(p.detach().double().abs().sum().item() for p in segmenter.parameters())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
