"""A trainer class whose model returns probabilities through a helper."""

import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(7)
class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(2, 8, 3), nn.GELU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 3))

    def predict(self, x):
        return self.body(x).softmax(dim=-1)

    def forward(self, x):
        return self.predict(x)


class Trainer:
    def __init__(self, model):
        self.model, self.criterion = model, nn.CrossEntropyLoss(label_smoothing=0.05)
        self.optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def step(self, batch):
        loss = self.criterion(self.model(batch["signal"]), batch["label"])
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


labels = torch.randint(3, (256,))
signals = torch.randn(256, 2, 12) + labels[:, None, None]
trainer = Trainer(Classifier())
for _ in range(4):
    for batch in DataLoader([{"signal": s, "label": c} for s, c in zip(signals, labels)], 16, shuffle=True):
        trainer.step(batch)
