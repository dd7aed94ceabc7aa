import torch
from torch import nn


class EdgeConv(nn.Module):
    def __init__(self, n_in, n_out, k=4):
        super().__init__()
        self.message, self.k = nn.Sequential(nn.Linear(2 * n_in, n_out), nn.LeakyReLU(0.2)), k

    def forward(self, x):
        distance = (x[:, None] - x[None]).pow(2).sum(-1).sqrt()
        distance = distance.masked_fill(torch.eye(len(x), dtype=torch.bool), float("inf"))
        near = x[distance.topk(self.k, largest=False).indices]
        own = x[:, None].expand_as(near)
        return self.message(torch.cat([own, near - own], -1)).max(1).values


torch.manual_seed(231)
cloud = torch.randn(60, 3)
part = (cloud.norm(dim=1) > 1.5).long()
dgcnn = nn.Sequential(EdgeConv(3, 12), EdgeConv(12, 12), nn.Linear(12, 2))
opt = torch.optim.Adam(dgcnn.parameters(), lr=0.02)
for epoch in range(40):
    opt.zero_grad()
    loss = nn.functional.cross_entropy(dgcnn(cloud), part)
    loss.backward()
    opt.step()
checksum = sum(p.detach().double().abs().sum().item() for p in dgcnn.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
