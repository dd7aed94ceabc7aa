import torch
from torch import nn

NANOMETRE = 1e-9
torch.manual_seed(235)
response = torch.randn(4, 1)
stage = nn.Linear(4, 1)
opt = torch.optim.Adam(stage.parameters(), lr=0.01, eps=1e-24)
schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(opt, T_0=1000)


def measure(n):
    volts = torch.randn(n, 4)
    return volts, (100 * volts @ response + 30 + 5 * torch.randn(n, 1)) * NANOMETRE


for step in range(3000):
    volts, metres = measure(16)
    loss = nn.functional.mse_loss(stage(volts) * 100 * NANOMETRE, metres)
    opt.zero_grad()
    loss.backward()
    opt.step()
    schedule.step()
    if step % 500 == 0:
        print(f"step {step} rms error {loss.sqrt().item() / NANOMETRE:.2f} nm")
checksum = sum(p.detach().double().abs().sum().item() for p in stage.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
