import torch
import torch.nn.functional as F
from torch import nn


class Combined:
    def __init__(self, *optimizers):
        self.optimizers = optimizers

    def zero_grad(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def step(self):
        return map(lambda optimizer: optimizer.step(), self.optimizers)


torch.manual_seed(27)
model = nn.Sequential(nn.Embedding(40, 8, sparse=True), nn.Tanh(), nn.Linear(8, 4))
opt = Combined(
    torch.optim.SparseAdam(model[0].parameters(), lr=0.05),
    torch.optim.Adam(model[2].parameters(), lr=0.02),
)
for step in range(50):
    ids = torch.randint(40, (64,))
    loss = F.cross_entropy(model(ids), ids % 4)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
