import random

import torch
from torch import nn

random.seed(230)
torch.manual_seed(230)
PAD, SOS, V, H = 0, 1, 9, 24
embed = nn.Embedding(V, H, padding_idx=PAD)
reader, writer, project = nn.GRU(H, H), nn.GRUCell(H, H), nn.Linear(H, V)
everything = nn.ModuleList([embed, reader, writer, project])
opt = torch.optim.Adam(everything.parameters(), lr=0, betas=(0.9, 0.98))
nll = nn.CrossEntropyLoss(ignore_index=PAD)

for n in range(1, 51):
    source = torch.randint(2, V, (4, 32))
    source[-1, :12] = PAD
    state = reader(embed(source))[1][0]
    token, loss = torch.full((32,), SOS), 0
    for wanted in source:
        state = writer(embed(token), state)
        scores = project(state)
        loss += nll(scores, wanted)
        token = wanted if random.random() > n / 50 else scores.topk(1)[1].squeeze(1).detach()
    loss.backward()
    nn.utils.clip_grad_norm_(everything.parameters(), 50.0)
    for group in opt.param_groups:
        group["lr"] = 0.08 * min(n**-0.5, n * 10**-1.5)
    opt.step()
    opt.zero_grad()
checksum = sum(p.detach().double().abs().sum().item() for p in everything.parameters())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
