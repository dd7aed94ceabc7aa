import torch
from torch import nn


class Prognosis(nn.Module):
    def __init__(self):
        super().__init__()
        self.context = nn.Linear(4, 12)
        self.cell = nn.RNNCell(2, 12)
        self.out = nn.Linear(12, 1)

    def forward(self, profile, readings):
        h = self.context(profile)
        for reading in readings:
            h = self.cell(reading, h)
        return self.out(h)


torch.manual_seed(120)
profile, readings = torch.randn(48, 4), torch.randn(40, 48, 2)
risk = 0.7 * profile[:, :1] + readings[-1, :, :1]
prognosis = Prognosis()
sgd = torch.optim.SGD(prognosis.parameters(), lr=0.04)

for epoch in range(40):
    sgd.zero_grad()
    loss = nn.functional.mse_loss(prognosis(profile, readings), risk)
    loss.backward()
    sgd.step()
checksum = sum(p.detach().double().abs().sum().item() for p in prognosis.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
