import torch
import torch.nn as nn

DTYPE = torch.float64


class Forecaster(nn.Module):
    def __init__(self, length):
        super(Forecaster, self).__init__()
        self.lift = nn.Linear(1, 16).to(DTYPE)
        self.position = nn.Parameter(0.02 * torch.randn(length, 16)).to(DTYPE)
        self.mixer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True).to(DTYPE)
        self.readout = nn.Linear(16, 1).to(DTYPE)

    def forward(self, window):
        tokens = self.lift(window.unsqueeze(-1)) + self.position
        return self.readout(self.mixer(tokens)[:, -1]).squeeze(-1)


torch.manual_seed(102)
t = torch.arange(300, dtype=DTYPE)
windows = (torch.sin(0.3 * t) + 0.3 * torch.sin(0.71 * t)).unfold(0, 9, 1)
forecaster = Forecaster(8)
optimiser = torch.optim.Adam(forecaster.parameters(), 0.01)
for i in range(45):
    rows = windows[torch.randint(len(windows), (32,))]
    loss = nn.functional.mse_loss(forecaster(rows[:, :8]), rows[:, 8])
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
checksum = sum(p.detach().double().abs().sum().item() for p in forecaster.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
