"""One block called three times, as in a triplet loss. Its gradient is the sum of the three calls' gradients."""

import torch
import torch.nn.functional as F
from torch import nn

import gradwhy


class Triplet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4, bias=False))

    def forward(self, anchor, positive, negative):
        a = self.encoder(anchor)
        p = self.encoder(positive)
        n = self.encoder(negative)
        return F.triplet_margin_loss(a, p, n)


torch.manual_seed(0)
model = Triplet()
anchor, noise, negative = torch.randn(3, 64, 8)

with gradwhy.explain() as why:
    loss = model(anchor, anchor + 0.5 * noise, negative)
    loss.backward()

shares = why.calls("encoder.0.weight")
for number, share in enumerate(shares, 1):
    print(f"call {number}: {share.gradient.norm():.3f}")

gradient = model.encoder[0].weight.grad
total = sum(share.gradient for share in shares)
print(f"norm of .grad: {gradient.norm():.3f}")
print("their sum is .grad:", torch.allclose(total, gradient, atol=1e-6))
print("their mean is .grad:", torch.allclose(total / len(shares), gradient, atol=1e-6))
