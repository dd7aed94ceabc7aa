import copy

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.online = nn.Sequential(nn.Linear(4, 24), nn.ReLU(), nn.Linear(24, 2))
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        state, action, reward, following = batch
        with torch.no_grad():
            expected = reward + 0.5 * self.target(following).max(1).values
        loss = F.smooth_l1_loss(self.online(state).gather(1, action[:, None]).squeeze(1), expected)
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.online.load_state_dict(self.target.state_dict())

    def configure_optimizers(self):
        return torch.optim.Adam(self.online.parameters(), lr=1e-2)


L.seed_everything(26, verbose=False)
state, action = torch.randn(256, 4), torch.randint(2, (256,))
dataset = TensorDataset(state, action, state[:, 0] * (2 * action - 1), 0.5 * state.roll(1, 1))
model = Model()
trainer = L.Trainer(
    max_epochs=5, accelerator="cpu", logger=False, enable_checkpointing=False,
    enable_progress_bar=False, enable_model_summary=False,
)
trainer.fit(model, DataLoader(dataset, batch_size=32, shuffle=True))
final = trainer.callback_metrics["loss"].item()
checksum = sum(p.detach().double().sum().item() for p in model.parameters())
print(f"final loss {final:.6f} checksum {checksum:.6f}")
