import torch
from torch import nn


class ClickModel(nn.Module):
    def __init__(self, n_items):
        super().__init__()
        self.items = nn.Embedding(n_items, 4)
        self.click = nn.Linear(4, 1)

    def add_items(self, count):
        known = self.items.weight.detach()
        self.items.weight = nn.Parameter(torch.cat([known, known.mean(0).expand(count, -1)]))
        self.items.num_embeddings += count

    def forward(self, ids):
        return self.click(self.items(ids)).squeeze(1)


torch.manual_seed(127)
appeal = torch.sigmoid(4 * torch.randn(30))
ctr = ClickModel(20)
optimizer = torch.optim.SGD(ctr.parameters(), lr=0.2)
for event in range(2600):
    if event == 2000:
        ctr.add_items(10)
    ids = torch.randint(ctr.items.num_embeddings, (32,))
    loss = nn.functional.binary_cross_entropy_with_logits(ctr(ids), torch.bernoulli(appeal[ids]))
    ctr.zero_grad()
    loss.backward()
    optimizer.step()
checksum = sum(p.detach().double().abs().sum().item() for p in ctr.parameters())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
