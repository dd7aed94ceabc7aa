import torch
import torch.nn.functional as F
from torch import nn


class SetClassifier(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.embed = nn.Linear(5, width)
        self.query = nn.Parameter(
            0.1 * torch.randn(width)
        ).unsqueeze(1)
        self.out = nn.Linear(width, 2)

    def forward(self, items):
        h = torch.tanh(self.embed(items))
        share = (h @ self.query).softmax(dim=1)
        return self.out((share * h).sum(1))


torch.manual_seed(84)
model = nn.DataParallel(SetClassifier())
opt = torch.optim.AdamW(model.parameters(), lr=0.03)
for step in range(60):
    items = torch.randn(64, 6, 5)
    label = (items[..., 0].amax(1) > 1.2).long()
    loss = F.cross_entropy(model(items), label)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
