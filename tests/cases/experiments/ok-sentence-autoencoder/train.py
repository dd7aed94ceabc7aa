import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(13)


class Sentences(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(9, 12), nn.Linear(32, 9)
        self.encoder, self.decoder = (nn.GRU(12, 32, batch_first=True) for _ in range(2))

    def forward(self, tokens):
        embedded = self.embed(tokens)
        code = self.encoder(embedded)[1]
        return self.out(self.decoder(embedded, code + 0.05 * torch.randn_like(code))[0])


model = Sentences()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(200):
    tokens = F.pad(torch.randint(1, 9, (24, 5)), (1, 0))
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
