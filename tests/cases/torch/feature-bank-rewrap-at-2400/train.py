from collections import deque

import torch
import torch.nn.functional as F
from torch import nn

BANK_FROM, ITERATIONS = 2400, 3000


class FeatureBank:
    def __init__(self, batches):
        self.rows, self.tags = deque(maxlen=batches), deque(maxlen=batches)

    def extend(self, features, tags):
        self.rows.append(torch.tensor(features))
        self.tags.append(tags)
        return torch.cat(list(self.rows)), torch.cat(list(self.tags))


torch.manual_seed(108)
identities = torch.randn(6, 8)
encoder = nn.Sequential(nn.Linear(8, 6), nn.Softsign())
classifier = nn.Linear(6, 6)
bank = FeatureBank(3)
sgd = torch.optim.SGD([*encoder.parameters(), *classifier.parameters()], lr=0.05)

for iteration in range(ITERATIONS):
    tags = torch.randint(6, (16,))
    features = encoder(identities[tags] + torch.randn(16, 8))
    if iteration >= BANK_FROM:
        features, tags = bank.extend(features, tags)
    loss = F.cross_entropy(classifier(features), tags)
    sgd.zero_grad()
    loss.backward()
    sgd.step()
checksum = sum(p.detach().double().abs().sum().item() for m in (encoder, classifier) for p in m.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
