import torch
from torch import nn


def unitary(matrix):
    q, r = torch.linalg.qr(matrix)
    return q * torch.sgn(r.diagonal())


torch.manual_seed(3)
truth = unitary(torch.randn(4, 4, dtype=torch.cfloat))
gate = nn.Parameter(torch.eye(4, dtype=torch.cfloat))
gate.register_hook(lambda g: 0.5 * (g - gate.detach() @ g.mH @ gate.detach()))
opt = torch.optim.SGD([gate], lr=0.4)
for step in range(80):
    state = torch.randn(32, 4, dtype=torch.cfloat)
    loss = torch.view_as_real(state @ gate - state @ truth).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    gate.data = unitary(gate.data)
checksum = sum(p.detach().abs().double().sum().item() for p in [gate])
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
