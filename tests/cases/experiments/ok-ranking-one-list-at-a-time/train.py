import torch
from torch import nn

torch.manual_seed(19)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 1, bias=False))

    def forward(self, documents):
        return self.score(documents).log_softmax(0)


model = Ranker()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for query in range(280):
    documents = torch.randn(12, 5)
    loss = -(model(documents) * (3 * documents[:, :1]).softmax(0)).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
