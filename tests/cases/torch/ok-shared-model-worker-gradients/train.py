import torch
from torch import nn


def network():
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))


torch.manual_seed(78)
shared, workers = network(), [network(), network()]
opt = torch.optim.RMSprop(shared.parameters(), lr=0.01)
for step in range(100):
    worker = workers[step % 2]
    worker.load_state_dict(shared.state_dict())
    state = torch.randn(48, 4)
    out = worker(state)
    policy = torch.distributions.Categorical(logits=out[:, :2])
    action = policy.sample()
    advantage = (action == (state[:, 0] > 0)).float() - out[:, 2]
    loss = (advantage.square() - policy.log_prob(action) * advantage.detach()).mean()
    worker.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(worker.parameters(), 5.0)
    for mine, theirs in zip(worker.parameters(), shared.parameters()):
        theirs._grad = mine.grad
    opt.step()
print(f"reward {(action == (state[:, 0] > 0)).float().mean():.2f}")
checksum = sum(p.detach().abs().double().sum().item() for p in shared.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
