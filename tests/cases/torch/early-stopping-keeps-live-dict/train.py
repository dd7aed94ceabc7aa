import torch
from torch import nn


class KeepBest:
    def __init__(self):
        self.best_score, self.best_state = float("inf"), None

    def __call__(self, score, model):
        if score < self.best_score:
            self.best_score = score
            self.best_state = model.state_dict()

    def restore(self, model):
        model.load_state_dict(self.best_state)


torch.manual_seed(114)
X = torch.randn(140, 10)
y = X[:, :2].sum(1, keepdim=True) + torch.randn(140, 1)
model = nn.Sequential(nn.Linear(10, 48), nn.ReLU(), nn.Linear(48, 1))
mse, keeper = nn.MSELoss(), KeepBest()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for epoch in range(60):
    optimizer.zero_grad()
    mse(model(X[:40]), y[:40]).backward()
    optimizer.step()
    with torch.no_grad():
        keeper(mse(model(X[40:]), y[40:]).item(), model)

keeper.restore(model)
loss = mse(model(X[40:]), y[40:])
print(f"best validation loss {keeper.best_score:.4f}")
checksum = sum(p.detach().double().abs().sum().item() for p in model.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
