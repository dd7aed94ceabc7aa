import torch
from torch import nn
from torch.nn.utils import prune

torch.manual_seed(210)
x = torch.randn(160, 10)
y = (x @ torch.randn(10, 3)).argmax(1)
net = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 3))
layers = [(net[0], "weight"), (net[2], "weight")]
for layer, name in layers:
    prune.identity(layer, name)
ticket = {name: p.detach().clone() for name, p in net.named_parameters()}

for level in range(3):
    if level:
        prune.global_unstructured(layers, prune.L1Unstructured, amount=0.5)
        with torch.no_grad():
            for name, p in net.named_parameters():
                p.copy_(ticket[name])
    opt = torch.optim.Adam(net.parameters(), lr=0.03)
    for step in range(20):
        opt.zero_grad()
        loss = nn.functional.cross_entropy(net(x), y)
        loss.backward()
        opt.step()
    print(f"level {level} loss {loss.item():.4f}")

for layer, name in layers:
    prune.remove(layer, name)
checksum = sum(p.detach().double().abs().sum().item() for p in net.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
