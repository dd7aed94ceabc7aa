import torch
import torch.nn.functional as F
from torch import nn


class SwishFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, beta):
        ctx.save_for_backward(x, beta)
        return x * torch.sigmoid(beta * x)

    @staticmethod
    def backward(ctx, grad):
        x, beta = ctx.saved_tensors
        s = torch.sigmoid(beta * x)
        inner = grad * x * s * (1 - s)
        return grad * s + inner * beta, None


class Swish(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.beta = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return SwishFunction.apply(x, self.beta)


torch.manual_seed(46)
model = nn.Sequential(nn.Linear(4, 16), Swish(16), nn.Linear(16, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.03)
for step in range(70):
    inputs = torch.randn(64, 4)
    loss = F.mse_loss(model(inputs), inputs[:, :1].abs())
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
