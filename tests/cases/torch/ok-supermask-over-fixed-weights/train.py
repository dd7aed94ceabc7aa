import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize


class TopHalf(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        return (scores > scores.median()).to(scores.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad


class Supermask(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.scores = nn.Parameter(0.1 * torch.rand(shape))

    def forward(self, weight):
        return 2 * weight * TopHalf.apply(self.scores)


torch.manual_seed(59)
model = nn.Sequential(nn.Linear(6, 48, bias=False), nn.ReLU(), nn.Linear(48, 3, bias=False)).requires_grad_(False)
for layer in model[::2]:
    parametrize.register_parametrization(layer, "weight", Supermask(layer.weight.shape))
opt = torch.optim.Adam(model.parameters(), lr=0.005)
for step in range(70):
    x = torch.randn(64, 6)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
