import torch
import torch.nn.functional as F
from torch import nn


class ScheduleFree(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})
        for p in self.param_groups[0]["params"]:
            self.state[p] = {"z": p.detach().clone(), "x": p.detach().clone()}

    @torch.no_grad()
    def mode(self, training):
        for p, state in self.state.items():
            p.copy_(state["x"].lerp(state["z"], 0.1 if training else 0.0))

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        group["count"] += 1
        for p, state in self.state.items():
            state["x"].lerp_(state["z"].sub_(p.grad, alpha=group["lr"]), 1 / group["count"])


torch.manual_seed(7)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
opt = ScheduleFree(model.parameters(), lr=0.8)
for step in range(80):
    opt.mode(True)
    x = torch.randn(64, 6)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    opt.mode(False)
checksum = sum(p.detach().abs().double().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
