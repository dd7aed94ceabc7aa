"""Fine-tune an encoder whose `encode()` returns numpy: in batches that fit, with a pull to the starting weights."""

import torch
import torch.nn.functional as F
from torch import nn

import gradwhy


class Encoder(nn.Module):
    """Stands in for a pretrained sentence encoder."""

    def __init__(self):
        super().__init__()
        self.words = nn.EmbeddingBag(50, 16)
        self.project = nn.Linear(16, 16)

    def forward(self, tokens):
        return self.project(self.words(tokens))

    @torch.no_grad()
    def encode(self, tokens):
        return self(tokens).numpy()


torch.manual_seed(0)
left, right = torch.randint(50, (2, 256, 6))
meaning = nn.init.normal_(torch.empty(50, 4))
similarity = F.cosine_similarity(meaning[left].mean(1), meaning[right].mean(1))


def error(encoder):
    """Scoring needs no graph, so this is the place for `encode()`."""
    a, b = torch.from_numpy(encoder.encode(left)), torch.from_numpy(encoder.encode(right))
    return F.mse_loss(F.cosine_similarity(a, b), similarity).item()


def fine_tune(encoder, start, pull):
    optimizer = torch.optim.Adam(encoder.parameters(), lr=0.02)
    for _ in range(15):
        # A backward for each batch frees that batch's graph, so memory does not grow with the data set.
        for batch in torch.randperm(len(left)).split(32):
            optimizer.zero_grad()
            a, b = encoder(left[batch]), encoder(right[batch])  # the module itself, not encode()
            loss = F.mse_loss(F.cosine_similarity(a, b), similarity[batch]) + pull * start.distance()
            loss.backward()
            optimizer.step()


encoder = Encoder()
start = gradwhy.snapshot(encoder)
print(f"error at the start: {error(encoder):.3f}")
for pull in (0.0001, 0.003):
    start.restore()
    fine_tune(encoder, start, pull)
    print(f"error with pull {pull}: {error(encoder):.3f}")
    print(f"distance with pull {pull}: {start.distance().item():.1f}")
print("changed:", ", ".join(start.changed()))
