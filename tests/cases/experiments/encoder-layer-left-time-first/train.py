import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(5)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1)
        self.out = nn.Linear(16, 2)

    def forward(self, ids):
        mixed = self.layer(self.embed(ids))
        return self.out(mixed.mean(1))


model = Classifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for step in range(160):
    ids = torch.randint(12, (24, 7))
    loss = F.cross_entropy(model(ids), (ids == 3).any(1).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
