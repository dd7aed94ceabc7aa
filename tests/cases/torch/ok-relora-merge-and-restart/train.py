import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler


class Factored(nn.Linear):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.weight.requires_grad = False
        self.a = nn.Parameter(0.3 * torch.randn(2, n_in))
        self.b = nn.Parameter(torch.zeros(n_out, 2))

    def forward(self, x):
        return super().forward(x) + x @ self.a.T @ self.b.T

    @torch.no_grad()
    def merge(self):
        self.weight += self.b @ self.a
        self.a.normal_(std=0.3)
        self.b.zero_()


torch.manual_seed(8)
layer, truth = Factored(8, 8), torch.randn(8, 8)
opt = torch.optim.Adam([layer.a, layer.b, layer.bias], lr=0.1)
schedule = lr_scheduler.LambdaLR(opt, lambda step: min(1, step % 20 / 3))
for step in range(1, 121):
    x = torch.randn(64, 8)
    loss = F.mse_loss(layer(x), x @ truth)
    opt.zero_grad()
    loss.backward()
    opt.step()
    schedule.step()
    if step % 20 == 0:
        layer.merge()
        opt.state.clear()
checksum = sum(p.detach().abs().double().sum().item() for p in layer.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
