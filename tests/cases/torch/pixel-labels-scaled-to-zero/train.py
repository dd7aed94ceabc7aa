"""Class masks are scaled like images and then cast, so every pixel is background."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(7)
class Tiles(Dataset):
    def __len__(self):
        return 128

    def __getitem__(self, index):
        image = torch.randn(1, 8, 8)
        mask = (image[0] > 0.3).to(torch.uint8)
        return image, (mask / 255).long()


net = nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 2, 1))
optimizer = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9)
for epoch in range(5):
    for images, masks in DataLoader(Tiles(), 8):
        loss = F.cross_entropy(net(images), masks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
