import torch
from torch import nn
from torch.distributions import Normal

torch.manual_seed(124)
actor = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
log_alpha = torch.zeros(1, requires_grad=True)
actor_optim = torch.optim.Adam(actor.parameters(), lr=0.02)
alpha_optim = torch.optim.SGD([log_alpha], lr=0.005)
target_entropy = -1.0

for update in range(50):
    state = torch.randn(64, 3)
    mean, log_std = actor(state).chunk(2, dim=1)
    pi = Normal(mean, log_std.exp())
    action = pi.rsample()
    log_prob = pi.log_prob(action)
    q = -(action - state.sum(1, keepdim=True)) ** 2

    actor_loss = (log_alpha.exp().detach() * log_prob - q).mean()
    actor_optim.zero_grad()
    actor_loss.backward()
    actor_optim.step()

    alpha_loss = -(log_alpha * (log_prob.detach() + target_entropy)).mean()
    actor_optim.zero_grad()
    alpha_loss.backward()
    alpha_optim.step()

print("alpha", log_alpha.exp().item())
checksum = sum(p.detach().double().abs().sum().item() for p in [*actor.parameters(), log_alpha])
print("final loss %.6g checksum %.6f" % (actor_loss.item(), checksum))
