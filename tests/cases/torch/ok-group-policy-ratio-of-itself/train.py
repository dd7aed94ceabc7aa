import copy

import torch
from torch import nn


torch.manual_seed(58)
policy = nn.Sequential(nn.Embedding(8, 12), nn.Linear(12, 5))
reference = copy.deepcopy(policy).eval()
opt = torch.optim.AdamW(policy.parameters(), lr=0.03)
for step in range(120):
    prompts = torch.randint(8, (6,))
    all_logp = policy(prompts).log_softmax(1)
    answers = torch.multinomial(all_logp.exp(), 8, replacement=True)
    reward = (answers == prompts[:, None] % 5).float()
    advantage = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)
    logp = all_logp.gather(1, answers)
    with torch.no_grad():
        reference_logp = reference(prompts).log_softmax(1).gather(1, answers)
    gap = reference_logp - logp
    loss = -(torch.exp(logp - logp.detach()) * advantage).mean() + 0.01 * (gap.exp() - gap - 1).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"reward {reward.mean():.2f}")
checksum = sum(p.detach().abs().double().sum().item() for p in policy.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
