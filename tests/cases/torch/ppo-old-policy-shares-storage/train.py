import torch
import torch.nn as nn
from torch.distributions import Categorical


def mlp():
    return nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 4))


class PPO:
    def __init__(self, clip=0.2, epochs=5):
        self.pi, self.pi_old = mlp(), mlp().requires_grad_(False)
        self.opt = torch.optim.Adam(self.pi.parameters(), lr=0.01)
        self.clip, self.epochs = clip, epochs

    def sync(self):
        for stale, fresh in zip(self.pi_old.parameters(), self.pi.parameters()):
            stale.data = fresh.data

    def update(self, s, a, adv):
        for _ in range(self.epochs):
            before = Categorical(logits=self.pi_old(s)).log_prob(a)
            ratio = (Categorical(logits=self.pi(s)).log_prob(a) - before).exp()
            loss = -torch.min(ratio * adv, ratio.clamp(1 - self.clip, 1 + self.clip) * adv).mean()
            self.opt.zero_grad()
            loss.backward()
            self.opt.step()
        return loss, ratio


torch.manual_seed(115)
ppo = PPO()
for rollout in range(10):
    ppo.sync()
    s = torch.randn(256, 6)
    a = Categorical(logits=ppo.pi_old(s)).sample()
    r = s.gather(1, a[:, None]).squeeze(1)
    loss, ratio = ppo.update(s, a, r - r.mean())
    print(f"rollout {rollout} reward {r.mean():.3f} largest ratio {ratio.max().item():.3f}")
checksum = sum(p.detach().double().abs().sum().item() for p in ppo.pi.parameters())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
