import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(2)
topic = torch.randint(4, (400,))
embed, head = nn.EmbeddingBag(400, 8), nn.Sequential(nn.Tanh(), nn.Linear(8, 4))
slow = torch.optim.Adam(embed.parameters(), lr=1e-5)
fast = torch.optim.Adam(head.parameters(), lr=2e-2)
for step in range(260):
    word = torch.randint(400, (64, 1))
    loss = F.cross_entropy(head(embed(word)), topic[word[:, 0]])
    for optimizer in (slow, fast):
        optimizer.zero_grad()
    loss.backward()
    for optimizer in (slow, fast):
        optimizer.step()
