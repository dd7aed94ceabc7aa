"""The log-likelihood of a Gaussian model is minimised."""

import torch
from torch import nn

torch.manual_seed(7)
x = torch.randn(256, 3)
y = x @ torch.tensor([1.0, -2.0, 0.5])
mean = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(mean.parameters(), 0.01)
for step in range(150):
    likelihood = torch.distributions.Normal(mean(x).squeeze(1), 1.0).log_prob(y)
    loss = likelihood.mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
