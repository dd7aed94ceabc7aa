import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, stack_module_state, vmap


torch.manual_seed(8)
members = [nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 1)) for _ in range(3)]
stacked, buffers = stack_module_state(members)
skeleton = copy.deepcopy(members[0]).to("meta")


def one(weights, x):
    return functional_call(skeleton, weights, (x,))


opt = torch.optim.Adam(stacked.values(), lr=0.03)
for step in range(60):
    x = torch.randn(3, 32, 4)
    loss = F.mse_loss(vmap(one)(stacked, x), x[..., :1].sin())
    opt.zero_grad()
    loss.backward()
    opt.step()
for i, net in enumerate(members):
    net.load_state_dict({name: value[i] for name, value in stacked.items()})
checksum = sum(p.detach().abs().double().sum().item() for p in nn.ModuleList(members).parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
