import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call


torch.manual_seed(59)
net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
rates = nn.Parameter(torch.full((4,), 0.05))


def episode(training):
    slope = 2 + 0.5 * torch.randn(())
    support, query = torch.randn(2, 12, 1)
    fast = dict(net.named_parameters())
    for _ in range(2):
        inner = F.mse_loss(functional_call(net, fast, support), slope * support)
        grads = torch.autograd.grad(inner, list(fast.values()), create_graph=training)
        fast = {name: w - rate * g for (name, w), rate, g in zip(fast.items(), rates, grads)}
    return F.mse_loss(functional_call(net, fast, query), slope * query)


opt = torch.optim.Adam([{"params": net.parameters()}, {"params": [rates], "lr": 1e-3}], lr=0.02)
for step in range(50):
    loss = (episode(True) + episode(True)) / 2
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"held-out {np.mean([episode(False).item() for _ in range(25)]):.4f}")
checksum = sum(p.detach().abs().double().sum().item() for p in net.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
