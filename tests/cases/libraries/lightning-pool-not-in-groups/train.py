import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.GRU(4, 16, batch_first=True)
        self.pool = nn.Linear(16, 1, bias=False)
        self.classifier = nn.Linear(16, 4)

    def forward(self, x):
        states, _ = self.encoder(x)
        return self.classifier((self.pool(states).softmax(1) * states).sum(1))

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self(x), y)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        groups = [
            {"params": self.encoder.parameters(), "lr": 1e-2},
            {"params": self.classifier.parameters()},
        ]
        return torch.optim.AdamW(groups, lr=2e-2)


L.seed_everything(21, verbose=False)
x = torch.randn(256, 6, 4)
dataset = TensorDataset(x, x[:, 1].argmax(1))
model = Model()
trainer = L.Trainer(
    max_epochs=5, accelerator="cpu", logger=False, enable_checkpointing=False,
    enable_progress_bar=False, enable_model_summary=False,
)
trainer.fit(model, DataLoader(dataset, batch_size=32, shuffle=True))
final = trainer.callback_metrics["loss"].item()
checksum = sum(p.detach().double().sum().item() for p in model.parameters())
print(f"final loss {final:.6f} checksum {checksum:.6f}")
