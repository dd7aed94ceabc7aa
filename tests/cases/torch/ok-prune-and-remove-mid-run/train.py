import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune


torch.manual_seed(65)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
opt = torch.optim.Adam(model.parameters(), lr=0.02)
targets = [(model[0], "weight"), (model[2], "weight")]
for step in range(120):
    if step in (20, 40, 60):
        prune.global_unstructured(targets, prune.L1Unstructured, amount=0.45)
    if step == 90:
        for layer, name in targets:
            mask = layer.weight_mask.clone()
            prune.remove(layer, name)
            layer.weight.register_hook(mask.mul)
            opt.state[layer.weight]["exp_avg"].mul_(mask)
    x = torch.randn(64, 8)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
