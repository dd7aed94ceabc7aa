import torch
import torch.nn.functional as F
from torch import nn


torch.manual_seed(32)
hyper = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 8 * 4 + 8))
target = nn.Linear(4, 8).requires_grad_(False)
readout = nn.Linear(8, 1)


def predict(task, x):
    flat = hyper(task)
    generated = {"weight": flat[:32].view(8, 4), "bias": flat[32:]}
    target.load_state_dict(generated)
    return readout(torch.tanh(target(x)))


opt = torch.optim.Adam([*hyper.parameters(), *readout.parameters()], lr=0.02)
for step in range(120):
    task = torch.eye(2)[step % 2]
    x = torch.randn(48, 4)
    loss = F.mse_loss(predict(task, x), x[:, :2] @ task[:, None])
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in [*hyper.parameters(), *readout.parameters()])
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
