import torch
from torch import nn


class BagClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch = nn.Sequential(nn.Linear(8, 16), nn.ReLU())
        self.score = nn.Sequential(nn.Linear(16, 8, bias=False), nn.Tanh(), nn.Linear(8, 1, bias=False))
        self.slide = nn.Linear(16, 1)

    def forward(self, bags):
        h = self.patch(bags)
        weights = self.score(h).softmax(dim=-1)
        return self.slide((weights * h).sum(dim=1)).flatten()


def slides(n):
    bags, tumour = torch.randn(n, 6, 8), torch.randint(2, (n,)).float()
    bags[torch.arange(n), torch.randint(6, (n,)), :3] += 2.5 * tumour[:, None]
    return bags, tumour


torch.manual_seed(117)
mil = BagClassifier()
optimizer = torch.optim.Adam(mil.parameters(), lr=0.02)
for step in range(50):
    bags, tumour = slides(48)
    loss = nn.functional.binary_cross_entropy_with_logits(mil(bags), tumour)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
checksum = sum(p.detach().double().abs().sum().item() for p in mil.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
