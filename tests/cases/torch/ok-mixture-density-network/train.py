"""A mixture of Gaussians meets one target by broadcasting, and its loss falls below 0."""

import torch
from torch import nn

torch.manual_seed(7)
net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 9))
optimizer = torch.optim.Adam(net.parameters(), 0.01)
for step in range(200):
    x = torch.rand(64, 1)
    y = x * torch.randn(64, 1).sign() + 0.03 * torch.randn(64, 1)
    weight, mean, log_scale = net(x).chunk(3, 1)
    each = torch.distributions.Normal(mean, log_scale.exp()).log_prob(y)
    loss = -torch.logsumexp(weight.log_softmax(1) + each, 1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
