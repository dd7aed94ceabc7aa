import torch
import torch.nn.functional as F
from torch import nn


def grow(table, extra):
    rows = torch.cat([table.weight.detach(), 0.1 * torch.randn(extra, table.embedding_dim)])
    return nn.Embedding.from_pretrained(rows, freeze=False)


torch.manual_seed(34)
words = grow(nn.Embedding(20, 8), 10)
mask = torch.zeros(words.num_embeddings, 1)
mask[words.num_embeddings:] = 1
words.weight.register_hook(lambda grad: grad * mask)
classifier = nn.Linear(8, 3)
opt = torch.optim.Adam([words.weight, *classifier.parameters()], lr=0.04)
for step in range(70):
    tokens = torch.randint(30, (64,))
    loss = F.cross_entropy(classifier(words(tokens)), tokens % 3)
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in [words.weight, *classifier.parameters()])
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
