import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad_and_value


torch.manual_seed(52)
model = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 1))


def objective(weights, x, y):
    return F.mse_loss(functional_call(model, weights, x), y)


opt = torch.optim.Adam(model.parameters(), lr=0.02)
for step in range(50):
    x = torch.randn(48, 5)
    weights = {name: p.detach() for name, p in model.named_parameters()}
    grads, loss = grad_and_value(objective)(weights, x, x[:, :1] - x[:, 2:3])
    for name, p in weights.items():
        p.grad = grads[name]
    opt.step()
    opt.zero_grad()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
