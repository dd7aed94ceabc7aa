import torch
import torch.nn.functional as F
from torch import nn
import ops


torch.manual_seed(44)
encoder = nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 12))
classifier = nn.Linear(12, 4)


def batch(n):
    x = torch.randn(n, 8)
    return x, x[:, :4].argmax(1)


opt = torch.optim.AdamW([*encoder.parameters(), *classifier.parameters()], lr=0.02)
for step in range(60):
    x, y = batch(64)
    features = ops.rescale(encoder(x))
    loss = F.cross_entropy(classifier(features), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in [*encoder.parameters(), *classifier.parameters()])
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
