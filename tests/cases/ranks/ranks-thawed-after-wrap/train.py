import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(10, 24)
        self.body = nn.Linear(24, 24)
        self.head = nn.Linear(24, 4)

    def forward(self, x):
        return self.head(F.gelu(self.body(F.gelu(self.stem(x)))))


def batches(rank, count):
    rule = torch.randn(10, 4, generator=torch.Generator().manual_seed(7))
    shard = torch.Generator().manual_seed(100 + rank)
    for _ in range(count):
        x = torch.randn(32, 10, generator=shard)
        yield x, (x @ rule).argmax(1)


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(4)
net = Net()
net.stem.requires_grad_(False)
model = DDP(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)

for step, (x, y) in enumerate(batches(rank, 60)):
    if step == 15:
        net.stem.requires_grad_(True)
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

checksum = sum(p.detach().double().sum().item() for p in model.parameters())
if rank == 0:
    print(f"final loss {loss.item():.6f} checksum {checksum:.6f}")
dist.barrier()
dist.destroy_process_group()
