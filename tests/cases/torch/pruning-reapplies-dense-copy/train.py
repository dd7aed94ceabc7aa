import torch
from torch import nn


class MagnitudePruner:
    def __init__(self):
        self.plan = []

    def prune(self, model, share):
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                dense = layer.weight.data.clone()
                self.plan.append((layer, dense, dense.abs() > dense.abs().quantile(share)))

    def enforce(self):
        for layer, dense, keep in self.plan:
            layer.weight.data = dense * keep


torch.manual_seed(135)
x = torch.randn(200, 12)
y = (x @ torch.randn(12, 4)).argmax(1)
mlp = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 4))
pruner = MagnitudePruner()
opt = torch.optim.SGD(mlp.parameters(), lr=0.3)
for step in range(60):
    if step == 20:
        pruner.prune(mlp, 0.6)
    loss = nn.functional.cross_entropy(mlp(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    pruner.enforce()
checksum = sum(p.detach().double().abs().sum().item() for p in mlp.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
