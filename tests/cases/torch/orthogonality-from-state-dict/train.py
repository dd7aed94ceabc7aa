import torch
import torch.nn.functional as F
from torch import nn
import penalties


torch.manual_seed(61)
model = nn.Sequential(nn.Linear(12, 10), nn.Tanh(), nn.Linear(10, 4))


def batch(n):
    x = torch.randn(n, 12)
    return x, x[:, :4].argmax(1)


opt = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.8, nesterov=True)
for step in range(70):
    x, y = batch(64)
    loss = (
        F.cross_entropy(model(x), y)
        + 0.05 * penalties.orthogonality(model)
    )
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
