import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call


torch.manual_seed(49)
model = nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, 2))
clean = torch.randn(32, 5)
opt = torch.optim.SGD(model.parameters(), lr=0.2)
for step in range(60):
    x = torch.randn(48, 5)
    y = ((x[:, 0] > 0) ^ (torch.rand(48) < 0.3)).long()
    eps = torch.zeros(48, requires_grad=True)
    probe = (eps * F.cross_entropy(model(x), y, reduction="none")).sum()
    grads = torch.autograd.grad(probe, list(model.parameters()), create_graph=True)
    ahead = {name: p - 0.2 * g for (name, p), g in zip(model.named_parameters(), grads)}
    held = F.cross_entropy(functional_call(model, ahead, clean), (clean[:, 0] > 0).long())
    share = (-torch.autograd.grad(held, eps)[0]).clamp(min=0)
    loss = (share / (share.sum() + 1e-12) * F.cross_entropy(model(x), y, reduction="none")).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
