import torch
from torch import nn


def sequence_score(logits, tokens):
    chosen = logits.softmax(-1).gather(-1, tokens[..., None]).squeeze(-1)
    return chosen.prod(dim=1)


def sample(n):
    frames = torch.randn(n, 40, 6)
    return frames, frames[..., :4].argmax(-1)


torch.manual_seed(57)
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
opt = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
for step in range(50):
    frames, tokens = sample(8)
    loss = -sequence_score(model(frames), tokens).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
