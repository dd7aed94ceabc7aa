"""Learn binary codes for images. It runs without an error, the printed loss wobbles, and nothing is learned."""

import torch
from torch import nn


class HashNet(nn.Module):
    def __init__(self, bits):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Flatten())
        self.hash_layer = nn.Linear(216, bits)

    def forward(self, images):
        return self.hash_layer(self.features(images))


def balance_loss(codes):
    """Each bit should be 1 for half of the images."""
    bits = (torch.sign(codes) + 1) / 2
    return (bits.mean(dim=0) - 0.5).pow(2).mean()


torch.manual_seed(0)
net = HashNet(bits=12)
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
for step in range(40):
    loss = balance_loss(net(torch.randn(64, 1, 8, 8) + 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
