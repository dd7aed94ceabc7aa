import torch
import torch.nn.functional as F
from torch import nn


class Reversible(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, f):
        a, b = x.chunk(2, 1)
        y = torch.cat([b, a + f(b)], 1)
        ctx.f = f
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        b = ctx.saved_tensors[0].chunk(2, 1)[0].detach().requires_grad_()
        grad_b, grad_a = grad.chunk(2, 1)
        with torch.enable_grad():
            ctx.f(b).backward(grad_a)
        return torch.cat([grad_a, grad_b + b.grad], 1), None


torch.manual_seed(19)
stem, head = nn.Linear(5, 12), nn.Linear(12, 1)
blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(2))
model = nn.ModuleList([stem, blocks, head])
opt = torch.optim.Adam(model.parameters(), lr=0.02)
for step in range(70):
    x = torch.randn(48, 5)
    h = stem(x)
    for block in blocks:
        h = Reversible.apply(h, block)
    loss = F.mse_loss(head(h), x[:, :1].abs())
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
