import torch
from torch import nn


class Agent(nn.Module):
    gamma = 0.6

    def __init__(self):
        super().__init__()
        self.perceive = nn.Sequential(nn.Linear(5, 24), nn.ReLU(), nn.Linear(24, 16), nn.Tanh())
        self.value = nn.Linear(16, 1)
        self.optimizer = torch.optim.RMSprop(self.parameters(), lr=5e-3)

    def learn(self, obs, reward, next_obs):
        with torch.no_grad():
            there = self.perceive(next_obs)
            target = reward + self.gamma * self.value(there)
            here = self.perceive(obs)
        td_error = nn.functional.smooth_l1_loss(self.value(here), target)
        self.optimizer.zero_grad()
        td_error.backward()
        self.optimizer.step()
        return td_error


torch.manual_seed(109)
agent = Agent()
for tick in range(60):
    obs = torch.randn(64, 5)
    reward = obs[:, :1] - obs[:, 1:2].abs()
    loss = agent.learn(obs, reward, 0.7 * obs + 0.1 * torch.randn_like(obs))
checksum = sum(p.detach().double().abs().sum().item() for p in agent.parameters())
print("final loss %.6g checksum %.6f" % (loss.item(), checksum))
