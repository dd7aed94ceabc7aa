import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


torch.manual_seed(89)
model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()
x = torch.randn(64, 3).double()


def value_and_gradient(theta):
    nn.utils.vector_to_parameters(torch.tensor(theta), model.parameters())
    model.zero_grad()
    loss = F.mse_loss(model(x), x[:, :1] * x[:, 1:2])
    loss.backward()
    return loss.item(), np.concatenate([p.grad.numpy().ravel() for p in model.parameters()])


theta = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
value, g = value_and_gradient(theta)
direction = -g
for iteration in range(40):
    if direction @ g >= 0:
        direction = -g
    for length in 2.0 ** -np.arange(12):
        trial, new_g = value_and_gradient(theta + length * direction)
        if trial < value + 0.3 * length * (direction @ g):
            break
    theta, value = theta + length * direction, trial
    direction, g = -new_g + max(0, new_g @ (new_g - g) / (g @ g)) * direction, new_g
loss = torch.tensor(value)
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
