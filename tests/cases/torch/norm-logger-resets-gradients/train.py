import torch
import torch.nn.functional as F
from torch import nn


class GradientLog:
    def __init__(self):
        self.norms = []

    def before_step(self, model):
        grads = [p.grad for p in model.parameters()]
        self.norms.append(torch.stack(torch._foreach_norm(grads)).norm().item())
        torch._foreach_zero_(grads)


def fit(model, callbacks, steps):
    opt = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(steps):
        x = torch.randn(64, 5)
        loss = F.mse_loss(model(x), x[:, :1].relu())
        opt.zero_grad()
        loss.backward()
        for callback in callbacks:
            callback.before_step(model)
        opt.step()
    return loss


torch.manual_seed(50)
net = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1))
loss = fit(net, [GradientLog()], 50)
checksum = sum(p.detach().abs().double().sum().item() for p in net.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
