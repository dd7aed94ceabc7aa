import torch
import torch.nn.functional as F
from torch import nn


class FreezeAfter:
    def __init__(self, module, step):
        self.module, self.step = module, step

    def __call__(self, step):
        if step == self.step:
            for p in self.module.parameters():
                p.requires_grad_ = False


torch.manual_seed(11)
model = nn.Sequential(nn.EmbeddingBag(30, 8), nn.Tanh(), nn.Linear(8, 1))
value = torch.randn(30)
callbacks = [FreezeAfter(model[0], 300)]
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(500):
    for callback in callbacks:
        callback(step)
    words = torch.randint(30, (32, 4))
    loss = F.mse_loss(model(words).squeeze(1), value[words].mean(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
