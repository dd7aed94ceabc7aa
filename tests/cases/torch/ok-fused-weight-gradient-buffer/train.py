import torch
import torch.nn.functional as F
from torch import nn


class FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        ctx.weight = weight
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        ctx.weight.main_grad.addmm_(grad.T, ctx.saved_tensors[0])
        return grad @ ctx.weight, None


torch.manual_seed(84)
stem, out = nn.Linear(6, 16), nn.Linear(16, 3, bias=False)
out.weight.main_grad = torch.zeros_like(out.weight)
weights = [*stem.parameters(), out.weight]
opt = torch.optim.Adam(weights, lr=0.03)
for step in range(40):
    for x in torch.randn(2, 32, 6):
        loss = F.cross_entropy(FusedLinear.apply(stem(x).relu(), out.weight), x[:, :3].argmax(1))
        loss.backward()
    out.weight.grad = out.weight.main_grad.clone()
    opt.step()
    opt.zero_grad()
    out.weight.main_grad.zero_()
checksum = sum(p.detach().abs().double().sum().item() for p in (w for w in weights))
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
