import torch
import torch.nn.functional as F
from torch import nn

THRESHOLD = 0.95
torch.manual_seed(228)
centres = torch.randn(4, 8)
labels = torch.arange(4).repeat(4)
labelled = centres[labels] + 0.5 * torch.randn(16, 8)
model = nn.Sequential(nn.Linear(8, 20), nn.ReLU(), nn.Linear(20, 4))
opt = torch.optim.SGD(model.parameters(), lr=0.12)

for step in range(60):
    pool = centres[torch.randint(4, (48,))] + 0.5 * torch.randn(48, 8)
    weak, strong = model(torch.cat([pool, F.dropout(pool, 0.2)])).chunk(2)
    confidence, pseudo = weak.detach().softmax(1).max(1)
    mask = confidence.ge(THRESHOLD).float()
    supervised = F.cross_entropy(model(labelled), labels)
    unsupervised = (F.cross_entropy(strong, pseudo, reduction="none") * mask).mean()
    loss = supervised + unsupervised
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 10 == 0:
        print(f"step {step} share used {mask.mean():.2f}")
checksum = sum(p.detach().double().abs().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
