import torch
import torch.nn as nn

CLIP, BPTT = 0.02, 12
text = "the rain in spain stays mainly in the plain " * 14
alphabet = sorted(set(text))
stream = torch.tensor([alphabet.index(c) for c in text]).view(4, -1).t()


class CharLM(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.encoder, self.lstm, self.decoder = nn.Embedding(n, 12), nn.LSTM(12, 24), nn.Linear(24, n)

    def forward(self, chars, hidden):
        out, hidden = self.lstm(self.encoder(chars), hidden)
        return self.decoder(out).flatten(0, 1), tuple(h.detach() for h in hidden)


torch.manual_seed(125)
lm = CharLM(len(alphabet))
optimizer = torch.optim.SGD(lm.parameters(), lr=2.0)
for epoch in range(4):
    hidden = None
    for at in range(0, len(stream) - BPTT - 1, BPTT):
        optimizer.zero_grad()
        logits, hidden = lm(stream[at:at + BPTT], hidden)
        loss = nn.functional.cross_entropy(logits, stream[at + 1:at + BPTT + 1].flatten())
        loss.backward()
        optimizer.step()
        nn.utils.clip_grad_value_(lm.parameters(), CLIP)
checksum = sum(p.detach().double().abs().sum().item() for p in lm.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
