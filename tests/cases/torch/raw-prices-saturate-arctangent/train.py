import torch
import torch.nn.functional as F
from torch import nn


class Valuation(nn.Module):
    def __init__(self):
        super().__init__()
        self.price = nn.Linear(1, 6)
        self.traits = nn.Linear(4, 6)
        self.out = nn.Linear(12, 1)

    def forward(self, cap, traits):
        left = torch.atan(self.price(cap))
        right = torch.tanh(self.traits(traits))
        return self.out(torch.cat([left, right], 1))


torch.manual_seed(58)
model = Valuation()
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(90):
    size, traits = torch.rand(64, 1), torch.randn(64, 4)
    cap = 1e11 * (1 + 4 * size)
    loss = F.mse_loss(model(cap, traits), 2 * size + traits[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
