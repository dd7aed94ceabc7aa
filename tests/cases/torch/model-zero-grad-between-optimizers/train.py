import torch
from torch import nn, optim

VOCAB, HIDDEN = 8, 24


class Side(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB + 1, HIDDEN)
        self.rnn = nn.GRU(HIDDEN, HIDDEN, batch_first=True)

    def forward(self, tokens, state=None):
        return self.rnn(self.embed(tokens), state)


class Translator:
    def __init__(self):
        self.model = nn.ModuleDict({"encoder": Side(), "decoder": Side(), "words": nn.Linear(HIDDEN, VOCAB)})
        target_side = [*self.model.decoder.parameters(), *self.model.words.parameters()]
        self.optimizers = [optim.Adam(target_side, lr=0.02), optim.Adam(self.model.encoder.parameters(), lr=0.01)]

    def train_batch(self, source, target):
        _, state = self.model.encoder(source)
        shifted = nn.functional.pad(target[:, :-1], (1, 0), value=VOCAB)
        scores = self.model.words(self.model.decoder(shifted, state)[0])
        loss = nn.functional.cross_entropy(scores.transpose(1, 2), target)
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            self.model.zero_grad()
        return loss


torch.manual_seed(123)
translator = Translator()
for source in torch.randint(VOCAB, (45, 32, 4)):
    loss = translator.train_batch(source, source.flip(1))
checksum = sum(p.detach().double().abs().sum().item() for p in translator.model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
