import copy

import torch
import torch.nn.functional as F
from torch import nn


def log_prob(net, prompt, answer):
    return net(prompt).log_softmax(1).gather(1, answer[:, None]).squeeze(1)


torch.manual_seed(18)
policy = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
reference = copy.copy(policy)
opt = torch.optim.Adam(policy.parameters(), lr=0.01)
for step in range(60):
    prompt = torch.randn(64, 6)
    chosen, rejected = prompt[:, :4].argmax(1), prompt[:, :4].argmin(1)
    with torch.no_grad():
        baseline = log_prob(reference, prompt, chosen) - log_prob(reference, prompt, rejected)
    margin = log_prob(policy, prompt, chosen) - log_prob(policy, prompt, rejected) - baseline
    loss = -F.logsigmoid(0.5 * margin).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
checksum = sum(p.detach().abs().double().sum().item() for p in policy.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
