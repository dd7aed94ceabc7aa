import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call


def task():
    x = 4 * torch.rand(2, 16, 1) - 2
    return x, (1 + torch.rand(())) * torch.sin(x + 0.3 * torch.rand(()))


def query_loss(learner, inner_lr, x, y):
    fast = {name: p.detach().clone().requires_grad_() for name, p in learner.named_parameters()}
    support = F.mse_loss(functional_call(learner, fast, x[0]), y[0])
    grads = torch.autograd.grad(support, list(fast.values()), create_graph=True)
    adapted = {name: w - inner_lr * g for (name, w), g in zip(fast.items(), grads)}
    return F.mse_loss(functional_call(learner, adapted, x[1]), y[1])


torch.manual_seed(136)
learner = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
inner_lr = nn.Parameter(torch.tensor(0.01))
meta = torch.optim.Adam([{"params": learner.parameters()}, {"params": [inner_lr], "lr": 1e-3}], lr=0.02)
for outer in range(40):
    loss = sum(query_loss(learner, inner_lr, *task()) for _ in range(3)) / 3
    meta.zero_grad()
    loss.backward()
    meta.step()
checksum = sum(p.detach().double().abs().sum().item() for p in [*learner.parameters(), inner_lr])
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
