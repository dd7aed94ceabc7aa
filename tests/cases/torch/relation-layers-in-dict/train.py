import torch
import torch.nn.functional as F
from torch import nn


class RelationalNet(nn.Module):
    def __init__(self, width, relations, classes):
        super().__init__()
        self.self_loop = nn.Linear(width, width)
        self.by_relation = {name: nn.Linear(width, width, bias=False) for name in relations}
        self.classify = nn.Linear(width, classes)

    def forward(self, nodes, edges):
        out = self.self_loop(nodes)
        for name, (src, dst) in edges.items():
            out = out.index_add(0, dst, self.by_relation[name](nodes[src]))
        return self.classify(F.elu(out))


def main():
    torch.manual_seed(103)
    nodes = torch.randn(80, 8)
    edges = {name: torch.randint(80, (2, 120)) for name in ("cites", "writes")}
    src, dst = edges["cites"]
    labels = nodes.index_add(0, dst, nodes[src])[:, :3].argmax(1)
    gnn = RelationalNet(8, list(edges), 3)
    optim = torch.optim.Adam(gnn.parameters(), lr=0.03, weight_decay=5e-4)
    for _ in range(50):
        optim.zero_grad()
        loss = F.cross_entropy(gnn(nodes, edges), labels)
        loss.backward()
        optim.step()
    checksum = sum(p.detach().double().abs().sum().item() for p in gnn.parameters())
    print("final loss %.6g checksum %.6f" % (loss.item(), checksum))


main()
