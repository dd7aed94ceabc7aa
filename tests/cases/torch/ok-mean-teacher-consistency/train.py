"""An averaged teacher stays in train mode, and its noisy outputs are the targets."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
net, teacher = (nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2)) for _ in range(2))
teacher.load_state_dict(net.state_dict())
optimizer = torch.optim.Adam(net.parameters(), 0.01)
for step in range(150):
    x, unlabelled = torch.randn(16, 4), torch.randn(48, 4)
    with torch.no_grad():
        guess = teacher(unlabelled).softmax(1)
    loss = F.cross_entropy(net(x), (x[:, 0] > 0).long()) + step / 50 * F.mse_loss(net(unlabelled).softmax(1), guess)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for slow, fast in zip(teacher.parameters(), net.parameters()):
            slow.lerp_(fast, 0.05)
