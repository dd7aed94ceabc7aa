import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.pi, self.v = nn.Linear(3, 16), nn.Linear(16, 3), nn.Linear(16, 1)

    def forward(self, obs):
        h = torch.tanh(self.body(torch.from_numpy(obs).float()))
        return Categorical(logits=self.pi(h)), self.v(h)[0]


torch.manual_seed(219)
rng = np.random.default_rng(219)
ac = ActorCritic()
opt = torch.optim.Adam(ac.parameters(), lr=0.02)
scores = []
for update in range(45):
    trace = []
    for _ in range(10):
        obs = rng.normal(size=3)
        dist, value = ac(obs)
        action = dist.sample()
        trace.append((dist.log_prob(action), value, obs[action.item()]))
    logps, values, rewards = zip(*trace)
    following = [v.item() for v in values[1:]] + [0.0]
    returns = torch.tensor([r + 0.3 * v for r, v in zip(rewards, following)]).float()
    advantage = returns - torch.stack(values)
    loss = -(torch.stack(logps) * advantage.detach()).mean() + 0.5 * advantage.pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    scores.append(np.mean(rewards))
print(f"reward {np.mean(scores[:5]):.2f} -> {np.mean(scores[-5:]):.2f}")
checksum = sum(p.detach().double().abs().sum().item() for p in ac.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
