import torch
from torch import nn

torch.manual_seed(205)
ecg = nn.Sequential(
    nn.Conv1d(2, 8, 5),
    nn.InstanceNorm1d(8, affine=True),
    nn.ReLU(inplace=True),
    nn.Conv1d(8, 8, 3, stride=2),
    nn.BatchNorm1d(8),
    nn.ReLU(inplace=True),
    nn.Flatten(),
    nn.Linear(72, 12),
    nn.BatchNorm1d(12),
    nn.Tanh(),
    nn.Linear(12, 3),
)
sgd = torch.optim.SGD(ecg.parameters(), lr=0.1)
clock = torch.arange(24.0)

for step in range(45):
    rhythm = torch.randint(3, (32,))
    trace = torch.sin((0.3 + 0.3 * rhythm.view(-1, 1, 1)) * clock) + 0.7 * torch.randn(32, 2, 24)
    loss = nn.functional.cross_entropy(ecg(trace), rhythm)
    sgd.zero_grad()
    loss.backward()
    sgd.step()
checksum = sum(p.detach().double().abs().sum().item() for p in ecg.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
