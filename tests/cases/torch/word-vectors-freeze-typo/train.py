from __future__ import print_function
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.autograd import Variable

np.random.seed(105)
torch.manual_seed(105)
glove = np.random.randn(40, 12).astype('float32')


class TextCNN(nn.Module):
    def __init__(self, vectors):
        super(TextCNN, self).__init__()
        self.lookup = nn.Embedding(*vectors.shape)
        self.lookup.weight.data.copy_(torch.from_numpy(vectors))
        self.lookup.weight.required_grad = False
        self.convs = nn.ModuleList([nn.Conv1d(12, 8, k) for k in (2, 3)])
        self.fc = nn.Linear(16, 2)

    def forward(self, x):
        x = self.lookup(x).transpose(1, 2)
        x = torch.cat([F.relu(c(x)).max(2)[0] for c in self.convs], 1)
        return F.log_softmax(self.fc(x), dim=1)


cnn = TextCNN(glove)
optimizer = torch.optim.Adam(cnn.parameters(), lr=0.02)
for it in range(50):
    words = np.random.randint(0, 40, (64, 8))
    label = (words < 3).any(1).astype('int64')
    optimizer.zero_grad()
    loss = F.nll_loss(cnn(Variable(torch.from_numpy(words))), Variable(torch.from_numpy(label)))
    loss.backward()
    optimizer.step()
checksum = sum(p.detach().double().abs().sum().item() for p in cnn.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
