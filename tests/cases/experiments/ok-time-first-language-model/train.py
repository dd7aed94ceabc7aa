import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(11)
text = (torch.randint(1, 3, (1700, 10)).cumsum(0) % 13)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.out = nn.Embedding(13, 12), nn.LSTM(12, 24), nn.Linear(24, 13)

    def forward(self, words, state):
        hidden, state = self.lstm(F.dropout(self.embed(words), 0.1, self.training), state)
        return self.out(hidden).view(-1, 13), state


model, state = Model(), (torch.zeros(1, 10, 24), torch.zeros(1, 10, 24))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for start in range(0, 1690, 10):
    scores, state = model(text[start : start + 10], tuple(part.detach() for part in state))
    loss = F.cross_entropy(scores, text[start + 1 : start + 11].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
