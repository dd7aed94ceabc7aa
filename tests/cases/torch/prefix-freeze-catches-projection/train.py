import torch
import torch.nn.functional as F
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.GRU(4, 16, batch_first=True)
        self.encoder_proj = nn.Linear(16, 12)
        self.tags = nn.Linear(12, 4)

    def forward(self, x):
        return self.tags(F.gelu(self.encoder_proj(self.encoder(x)[0])))


def freeze(module, prefixes):
    for name, p in module.named_parameters():
        p.requires_grad = not name.startswith(prefixes)


torch.manual_seed(43)
model = Tagger()
freeze(model, ("encoder",))
opt = torch.optim.Adam([
    {"params": model.encoder_proj.parameters(), "lr": 0.01},
    {"params": model.tags.parameters(), "lr": 0.03},
])
for step in range(60):
    x = torch.randn(24, 5, 4)
    loss = F.cross_entropy(model(x).transpose(1, 2), x.argmax(2))
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
