import functools

import torch
import torch.nn.functional as F
from torch import nn


torch.manual_seed(31)
rnn = nn.RNN(3, 12, batch_first=True)
head = nn.Linear(12, 1)
weights = [*rnn.parameters(), *head.parameters()]
trainable = filter(lambda p: p.requires_grad, weights)
clip = functools.partial(nn.utils.clip_grad_norm_, trainable, max_norm=0.5)
opt = torch.optim.SGD(weights, lr=0.1)
for step in range(80):
    x = torch.randn(32, 6, 3)
    loss = F.mse_loss(head(rnn(x)[1][0]), x[:, -2:, :1].sum(1))
    opt.zero_grad()
    loss.backward()
    norm = clip()
    opt.step()
print(f"gradient norm {norm:.3f}")
checksum = sum(p.detach().abs().double().sum().item() for p in (w for w in weights))
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
