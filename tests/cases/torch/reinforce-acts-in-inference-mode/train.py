import torch
from torch import nn
from torch.distributions import Categorical


@torch.inference_mode()
def act(policy, state):
    dist = Categorical(logits=policy(state))
    action = dist.sample()
    return action, dist.log_prob(action)


def episode(policy, horizon=4, envs=32):
    logps, rewards = [], []
    for _ in range(horizon):
        state = torch.randn(envs, 4)
        action, logp = act(policy, state)
        logps.append(logp)
        rewards.append((action == state[:, :3].argmax(1)).float())
    return torch.stack(logps), torch.stack(rewards)


if __name__ == "__main__":
    torch.manual_seed(110)
    policy = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
    adam = torch.optim.Adam(policy.parameters(), lr=0.03)
    for update in range(40):
        logps, rewards = episode(policy)
        loss = -(logps * (rewards - rewards.mean())).mean()
        adam.zero_grad()
        loss.backward()
        adam.step()
    print(f"mean reward {rewards.mean():.3f}")
    checksum = sum(p.detach().double().abs().sum().item() for p in policy.parameters())
    print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
