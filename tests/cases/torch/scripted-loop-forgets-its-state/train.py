import torch
import torch.nn.functional as F
from torch import nn


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 16)
        self.blocks = nn.ModuleList([nn.Linear(16, 16) for _ in range(3)])
        self.head = nn.Linear(16, 2)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        x = self.stem(inputs)
        out = x
        for block in self.blocks:
            out = torch.tanh(block(x))
        return self.head(out)


torch.manual_seed(57)
model = torch.jit.script(Tower())
opt = torch.optim.Adam(model.parameters(), lr=0.02)
for step in range(70):
    batch = torch.randn(96, 6)
    loss = F.cross_entropy(model(batch), (batch[:, 0] * batch[:, 1] > 0).long())
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
