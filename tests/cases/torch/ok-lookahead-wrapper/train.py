import torch
from torch import nn


class Lookahead:
    def __init__(self, base, k=3, alpha=0.5):
        self.base, self.k, self.alpha, self.calls = base, k, alpha, 0
        self.fast = [p for group in base.param_groups for p in group["params"]]
        self.slow = [p.data.clone() for p in self.fast]

    def step(self, closure):
        self.base.zero_grad()
        loss = closure()
        loss.backward()
        for p in self.fast:
            if p.dim() > 1:
                p.grad -= p.grad.mean(1, keepdim=True)
        self.base.step()
        self.calls += 1
        if self.calls % self.k == 0:
            for p, slow in zip(self.fast, self.slow):
                slow += self.alpha * (p.data - slow)
                p.data.copy_(slow)
        return loss


torch.manual_seed(223)
x = torch.randn(128, 7)
counts = torch.poisson((x[:, :1] - x[:, 1:2]).mul(0.6).exp())
glm = nn.Sequential(nn.Linear(7, 12), nn.CELU(), nn.Linear(12, 1))
ranger = Lookahead(torch.optim.RAdam(glm.parameters(), lr=0.1))
for _ in range(54):
    loss = ranger.step(lambda: nn.functional.poisson_nll_loss(glm(x), counts))
checksum = sum(p.detach().double().abs().sum().item() for p in glm.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
