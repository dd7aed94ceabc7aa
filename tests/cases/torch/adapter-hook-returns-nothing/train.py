import torch
import torch.nn.functional as F
from torch import nn


class Adapter(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.down = nn.Linear(width, 4)
        self.up = nn.Linear(4, width)

    def attach(self, layer):
        def hook(module, args, output):
            output = output + self.up(F.gelu(self.down(output)))
        return layer.register_forward_hook(hook)


torch.manual_seed(8)
base = nn.Sequential(nn.Linear(8, 24), nn.Tanh()).requires_grad_(False)
adapter = Adapter(24)
adapter.attach(base[0])
head = nn.Linear(24, 3)
trainable = [*adapter.parameters(), *head.parameters()]
opt = torch.optim.Adam(trainable, lr=0.03)
for step in range(60):
    x = torch.randn(64, 8)
    loss = F.cross_entropy(head(base(x)), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in (p for p in trainable))
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
