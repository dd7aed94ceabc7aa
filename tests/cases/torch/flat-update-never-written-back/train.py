import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector


@torch.no_grad()
def normalised_step(model, length):
    direction = parameters_to_vector([p.grad for p in model.parameters()])
    flat = parameters_to_vector(model.parameters())
    flat.sub_(length * direction / direction.norm())
    model.zero_grad()


torch.manual_seed(74)
model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 1))
x = torch.randn(128, 5)
y = x[:, :1].tanh() + x[:, 3:4]
for step in range(60):
    loss = F.mse_loss(model(x), y)
    loss.backward()
    normalised_step(model, 0.05)
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
