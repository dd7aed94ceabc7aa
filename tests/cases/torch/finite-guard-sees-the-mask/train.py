import torch
from torch import nn


def positions(n):
    board = torch.randn(n, 9)
    taken = torch.rand(n, 9) < 0.3
    taken[:, 4] = False
    return board, taken, board.masked_fill(taken, -9.0).argmax(1)


def train_step(player, optimizer, board, taken, move):
    optimizer.zero_grad()
    logits = player(board).masked_fill(taken, float("-inf"))
    loss = nn.functional.cross_entropy(logits, move)
    loss.backward()
    if torch.isfinite(logits).all():
        optimizer.step()
    return loss


torch.manual_seed(130)
player = nn.Sequential(nn.Linear(9, 32), nn.ReLU(), nn.Linear(32, 9))
optimizer = torch.optim.Adam(player.parameters(), lr=0.02)
for game in range(45):
    loss = train_step(player, optimizer, *positions(64))
checksum = sum(p.detach().double().abs().sum().item() for p in player.parameters())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
