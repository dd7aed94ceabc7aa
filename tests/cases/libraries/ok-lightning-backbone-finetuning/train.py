import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BackboneFinetuning
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(10, 24, bias=False), nn.BatchNorm1d(24), nn.ReLU())
        self.head = nn.Linear(24, 3)

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self(x), y)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), lr=2e-2)


L.seed_everything(27, verbose=False)
x = torch.randn(256, 10)
dataset = TensorDataset(x, x[:, :3].argmax(1))
model = Model()
trainer = L.Trainer(
    max_epochs=6, accelerator="cpu", logger=False, enable_checkpointing=False,
    enable_progress_bar=False, enable_model_summary=False,
    callbacks=[BackboneFinetuning(unfreeze_backbone_at_epoch=2)],
)
trainer.fit(model, DataLoader(dataset, batch_size=32, shuffle=True))
final = trainer.callback_metrics["loss"].item()
checksum = sum(p.detach().double().sum().item() for p in model.parameters())
print(f"final loss {final:.6f} checksum {checksum:.6f}")
