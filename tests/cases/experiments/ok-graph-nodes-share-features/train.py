import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(12)
group = torch.randint(3, (90,))
edges = ((group[:, None] == group) & (torch.rand(90, 90) < 0.2)).float() + torch.eye(90)
features = F.one_hot(group, 6) + torch.randn(90, 6)


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.key, self.two = nn.Linear(6, 16), nn.Linear(16, 16, bias=False), nn.Linear(16, 3)

    def forward(self, features, edges):
        hidden = self.one(features).relu()
        weights = (self.key(hidden) @ hidden.T).masked_fill(edges == 0, -torch.inf).softmax(1)
        return self.two(weights @ hidden)


model = Graph()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for epoch in range(120):
    loss = F.cross_entropy(model(features, edges), group)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
