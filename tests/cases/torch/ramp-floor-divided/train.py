from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Config:
    steps: int = 50
    lr: float = 0.02
    depth_weight: float = 2.0


def run(cfg: Config) -> None:
    torch.manual_seed(118)
    parts = nn.ModuleDict({"shared": nn.Linear(9, 20), "kind": nn.Linear(20, 3), "depth": nn.Linear(20, 1)})
    opt = torch.optim.Adam(parts.parameters(), lr=cfg.lr)
    for step in range(cfg.steps):
        x = torch.randn(64, 9)
        h = F.mish(parts.shared(x))
        class_loss = F.cross_entropy(parts.kind(h), x[:, :3].argmax(1))
        depth_loss = F.l1_loss(parts.depth(h), 0.5 * x[:, 4:5])
        ramp = cfg.depth_weight * (step // cfg.steps)
        loss = class_loss + ramp * depth_loss
        opt.zero_grad()
        loss.backward()
        opt.step()
    checksum = sum(p.detach().double().abs().sum().item() for p in parts.parameters())
    print("final loss %.6g checksum %.6f" % (loss.item(), checksum))


run(Config())
