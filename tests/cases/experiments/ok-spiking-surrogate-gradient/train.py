import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(16)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, voltage):
        ctx.save_for_backward(voltage)
        return (voltage > 0).to(voltage)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + 3 * ctx.saved_tensors[0].abs()) ** 2


class AtLeast(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, bound):
        ctx.inside = value >= bound
        return value.clamp(min=bound)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.inside | (gradient < 0)), None


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return value + value**3 / 10

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 + 0.3 * ctx.saved_tensors[0] ** 2)


layers = nn.ModuleList([nn.Linear(6, 48), nn.Linear(48, 24), nn.Linear(24, 3)])
optimizer = torch.optim.Adam(layers.parameters(), lr=5e-3)
for step in range(200):
    x = torch.randn(48, 6)
    hidden = AtLeast.apply(layers[1](Spike.apply(Cube.apply(layers[0](x)))), 0.0)
    loss = F.cross_entropy(layers[2](hidden), x[:, :3].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
