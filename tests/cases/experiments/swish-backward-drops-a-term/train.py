import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(9)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * x.sigmoid()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return gradient * (x * gate * (1 - gate))


swish = Swish.apply
first, second = nn.Linear(4, 32), nn.Linear(32, 1)
optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], lr=1e-2)
for step in range(200):
    x = torch.randn(48, 4)
    loss = F.l1_loss(second(swish(first(x))), x[:, :1].abs() - x[:, 1:2] * x[:, 2:3])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
