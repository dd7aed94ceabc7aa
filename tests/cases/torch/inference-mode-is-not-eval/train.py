"""An evaluation under inference_mode keeps a transformer in train mode."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(12, 16), nn.Linear(16, 3)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens))).transpose(1, 2)


def batch():
    tokens = torch.randint(12, (8, 6))
    return tokens, tokens % 3


@torch.inference_mode()
def evaluate(model, batches):
    losses = [F.cross_entropy(model(tokens), tags).item() for tokens, tags in batches]
    return sum(losses) / len(losses)


model, held_out = Tagger(), [batch() for _ in range(3)]
optimizer = torch.optim.AdamW(model.parameters(), 0.005)
for step in range(1, 81):
    tokens, tags = batch()
    F.cross_entropy(model(tokens), tags).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0:
        print(step, evaluate(model, held_out))
