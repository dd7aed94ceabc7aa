import torch
import torch.nn.functional as F
from torch import nn


def flatten(module):
    flat = nn.Parameter(nn.utils.parameters_to_vector(module.parameters()).detach())
    flat.grad = torch.zeros_like(flat)
    offset = 0
    for p in module.parameters():
        span = slice(offset, offset + p.numel())
        p.data, p.grad = flat.data[span].view_as(p), flat.grad[span].view_as(p)
        offset += p.numel()
    return flat


torch.manual_seed(76)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
flat = flatten(model)
opt = torch.optim.Adam([flat], lr=0.02)
for step in range(60):
    x = torch.randn(64, 6)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    flat.grad.zero_()
    loss.backward()
    nn.utils.clip_grad_norm_([flat], 1.0)
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
