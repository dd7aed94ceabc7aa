import logging

import torch
from torch import nn

log = logging.getLogger("train")


def feed(batches):
    for index in range(batches):
        sensors = torch.randn(40, 6)
        flow = sensors[:, :2].sum(1, keepdim=True).tanh()
        flow[torch.rand(40) < 0.2] = float("nan")
        if index % 13 == 1:
            sensors[:, 3] = float("nan")
        yield sensors, flow


torch.manual_seed(234)
gauge = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 1))
opt = torch.optim.Adam(gauge.parameters(), lr=0.02)
for index, (sensors, flow) in enumerate(feed(52)):
    known = ~flow.isnan()
    loss = nn.functional.mse_loss(gauge(sensors)[known], flow[known])
    opt.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(gauge.parameters(), 1.0)
    if not norm.isfinite():
        log.info("skipping batch %d", index)
        continue
    opt.step()
checksum = sum(p.detach().double().abs().sum().item() for p in gauge.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
