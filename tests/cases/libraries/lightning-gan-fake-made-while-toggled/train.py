import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(4, 16), nn.LeakyReLU(0.2), nn.Linear(16, 2))
        self.critic = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))

    def training_step(self, batch, batch_idx):
        (real,) = batch
        opt_g, opt_d = self.optimizers()
        noise = torch.randn(len(real), 4)

        self.toggle_optimizer(opt_d)
        fake = self.generator(noise)
        d_loss = F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake.detach())).mean()
        self.manual_backward(d_loss)
        opt_d.step()
        opt_d.zero_grad()
        self.untoggle_optimizer(opt_d)

        self.toggle_optimizer(opt_g)
        g_loss = F.softplus(-self.critic(fake)).mean()
        self.manual_backward(g_loss)
        opt_g.step()
        opt_g.zero_grad()
        self.untoggle_optimizer(opt_g)
        self.log("loss", g_loss)

    def configure_optimizers(self):
        opt_g = torch.optim.Adam(self.generator.parameters(), lr=5e-3, betas=(0.5, 0.999))
        opt_d = torch.optim.Adam(self.critic.parameters(), lr=5e-3, betas=(0.5, 0.999))
        return [opt_g, opt_d], []


L.seed_everything(22, verbose=False)
dataset = TensorDataset(0.4 * torch.randn(256, 2) + torch.tensor([2.0, -1.0]))
model = Model()
trainer = L.Trainer(
    max_epochs=5, accelerator="cpu", logger=False, enable_checkpointing=False,
    enable_progress_bar=False, enable_model_summary=False,
)
trainer.fit(model, DataLoader(dataset, batch_size=32, shuffle=True))
final = trainer.callback_metrics["loss"].item()
checksum = sum(p.detach().double().sum().item() for p in model.parameters())
print(f"final loss {final:.6f} checksum {checksum:.6f}")
