import torch
import torch.nn.functional as F
from torch import nn


torch.manual_seed(45)
parts = nn.ModuleDict({"encoder": nn.Linear(10, 6), "decoder": nn.Linear(6, 10), "head": nn.Linear(6, 3)})
opt = torch.optim.AdamW(parts.parameters(), lr=0.02)
basis = torch.randn(4, 10)
for phase, steps in (("pretext", 300), ("probe", 300), ("finetune", 40)):
    for step in range(steps):
        source = torch.randn(32, 4)
        x = source @ basis
        with torch.set_grad_enabled(phase != "probe"):
            h = torch.tanh(parts.encoder(x))
        if phase == "pretext":
            loss = F.mse_loss(parts.decoder(h), x)
        else:
            loss = F.cross_entropy(parts.head(h), source[:, :3].argmax(1))
        opt.zero_grad()
        loss.backward()
        opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in parts.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
