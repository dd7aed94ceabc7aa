import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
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
torch.manual_seed(7)
model = DDP(Net())
own_group, _ = dist.new_subgroups(group_size=1)
state = PostLocalSGDState(process_group=None, subgroup=own_group, start_localSGD_iter=10)
model.register_comm_hook(state, post_localSGD_hook)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
averager = PeriodicModelAverager(period=5, warmup_steps=10)

for x, y in batches(rank, 61):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    averager.average_parameters(model.parameters())

checksum = sum(p.detach().double().sum().item() for p in model.parameters())
if rank == 0:
    print(f"final loss {loss.item():.6f} checksum {checksum:.6f}")
dist.barrier()
dist.destroy_process_group()
