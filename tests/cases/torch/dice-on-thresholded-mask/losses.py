import torch.nn.functional as F
from torch import nn


class DiceBCE(nn.Module):
    def __init__(self, dice_weight, level=0.5):
        super().__init__()
        self.dice_weight, self.level = dice_weight, level

    def forward(self, logits, truth):
        probs = logits.sigmoid()
        mask = (probs > self.level).float()
        dice = 1 - (2 * (mask * truth).sum() + 1) / (mask.sum() + truth.sum() + 1)
        return self.dice_weight * dice + (1 - self.dice_weight) * F.binary_cross_entropy_with_logits(logits, truth)
