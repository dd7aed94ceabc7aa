import torch
import torch.nn.functional as F
from torch import nn


class CosFace(nn.Module):
    def __init__(self, dim, people, scale=8.0, margin=0.2):
        super().__init__()
        self.proxies = nn.Parameter(torch.randn(people, dim))
        self.scale, self.margin = scale, margin

    def forward(self, embedding, person):
        cosine = F.linear(F.normalize(embedding), F.normalize(self.proxies))
        return F.cross_entropy(self.scale * (cosine - self.margin * F.one_hot(person, len(self.proxies))), person)


def fit(embedder, criterion, faces):
    optimizer = torch.optim.SGD(embedder.parameters(), lr=0.03, momentum=0.9, nesterov=True)
    for _ in range(50):
        person = torch.randint(len(faces), (48,))
        loss = criterion(embedder(faces[person] + 0.5 * torch.randn(48, 14)), person)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss


torch.manual_seed(126)
embedder = nn.Sequential(nn.Linear(14, 24), nn.ReLU(), nn.Linear(24, 5))
criterion = CosFace(5, 10)
loss = fit(embedder, criterion, torch.randn(10, 14))
checksum = sum(p.detach().double().abs().sum().item() for m in (embedder, criterion) for p in m.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
