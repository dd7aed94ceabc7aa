import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 3))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self(x), y)
        self.log("loss", loss)
        return loss

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer_closure()
        if self.trainer.global_step < 5:
            for group in optimizer.param_groups:
                group["lr"] = 1e-2 * (self.trainer.global_step + 1) / 5
            optimizer.step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


L.seed_everything(25, verbose=False)
x = torch.randn(256, 10)
dataset = TensorDataset(x, x[:, :3].argmax(1))
model = Model()
trainer = L.Trainer(
    max_epochs=8, accelerator="cpu", logger=False, enable_checkpointing=False,
    enable_progress_bar=False, enable_model_summary=False,
)
trainer.fit(model, DataLoader(dataset, batch_size=32, shuffle=True))
final = trainer.callback_metrics["loss"].item()
checksum = sum(p.detach().double().sum().item() for p in model.parameters())
print(f"final loss {final:.6f} checksum {checksum:.6f}")
