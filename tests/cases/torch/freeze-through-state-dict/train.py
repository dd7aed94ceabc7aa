import collections

import torch
import torch.nn.functional as F
from torch import nn


def make_model():
    trunk = nn.Sequential(nn.Linear(7, 20), nn.ReLU(), nn.Linear(20, 12), nn.ReLU())
    return nn.Sequential(collections.OrderedDict(trunk=trunk, head=nn.Linear(12, 3)))


torch.manual_seed(51)
pretrained = make_model().trunk.state_dict()
model = make_model()
model.trunk.load_state_dict(pretrained)
for name, tensor in model.state_dict().items():
    if name.startswith("trunk."):
        tensor.requires_grad = False
opt = torch.optim.Adam((p for p in model.parameters() if p.requires_grad), lr=0.03)
for step in range(60):
    x = torch.randn(64, 7)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
