import torch
from torch import nn


def to_srgb(linear):
    straight = 12.92 * linear
    curved = 1.055 * linear ** (1 / 2.4) - 0.055
    return torch.where(linear > 0.0031308, curved, straight)


class ColourCorrection(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.eye(3))
        self.offset = nn.Parameter(torch.zeros(3))

    def forward(self, raw):
        return to_srgb(raw @ self.matrix + self.offset)


torch.manual_seed(122)
raw = torch.rand(300, 3) - 0.02
chart = (raw @ (0.5 * torch.eye(3) + 0.15) + 0.05) ** (1 / 2.2)
camera = ColourCorrection()
opt = torch.optim.Adam(camera.parameters(), lr=0.01)
for n in range(40):
    opt.zero_grad()
    loss = (camera(raw) - chart).abs().mean()
    loss.backward()
    opt.step()
checksum = sum(p.detach().double().abs().sum().item() for p in camera.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
