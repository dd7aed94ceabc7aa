import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.optim import swa_utils


torch.manual_seed(90)
x = torch.randn(192, 6)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, :3].argmax(1)), 32, shuffle=True)
model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
averaged = swa_utils.AveragedModel(model)
opt = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
phases = [lr_scheduler.LambdaLR(opt, lambda epoch: epoch / 2), lr_scheduler.CosineAnnealingLR(opt, 5)]
schedule = lr_scheduler.SequentialLR(opt, phases, [2])
for epoch in range(14):
    for xb, yb in loader:
        loss = F.cross_entropy(model(xb), yb)
        opt.zero_grad()
        loss.backward()
        opt.step()
    if epoch < 7:
        schedule.step()
    elif epoch == 7:
        plateau = swa_utils.SWALR(opt, swa_lr=0.05, anneal_epochs=2)
    else:
        plateau.step()
        averaged.update_parameters(model)
swa_utils.update_bn(loader, averaged)
checksum = sum(p.detach().abs().double().sum().item() for p in averaged.parameters())
print(f"final loss {loss.item():.6g} checksum {checksum:.6f}")
