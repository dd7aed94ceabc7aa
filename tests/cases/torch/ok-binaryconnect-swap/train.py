import torch
import torch.nn as nn
from torch.autograd import Variable


class BinOp():
    def __init__(self, model):
        self.targets = [m.weight for m in model.modules() if isinstance(m, nn.Linear)]
        self.saved = [w.data.clone() for w in self.targets]

    def binarize(self):
        for w, s in zip(self.targets, self.saved):
            s.copy_(w.data)
            w.data.copy_(w.data.sign() * w.data.abs().mean())

    def restore(self):
        for w, s in zip(self.targets, self.saved):
            w.data.copy_(s)


torch.manual_seed(211)
data = torch.randn(200, 12)
target = data[:, :3].argmax(1)
model = nn.Sequential(nn.Linear(12, 32), nn.Hardtanh(), nn.Linear(32, 3))
bin_op = BinOp(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for epoch in range(50):
    bin_op.binarize()
    optimizer.zero_grad()
    loss = nn.CrossEntropyLoss()(model(Variable(data)), Variable(target))
    loss.backward()
    bin_op.restore()
    optimizer.step()
    for w in bin_op.targets:
        w.data.clamp_(-1, 1)
checksum = sum(p.detach().double().abs().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
