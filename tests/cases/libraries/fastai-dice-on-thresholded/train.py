from fastai.basics import *
from fastai.callback.all import *


def make_dls(x, y):
    rows = list(zip(x, y))
    return DataLoaders.from_dsets(rows[:256], rows[256:], bs=32, num_workers=0)


class Net(Module):
    def __init__(self, n_out):
        self.body = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 16), nn.ReLU())
        self.head = nn.Linear(16, n_out)

    def forward(self, x):
        return self.head(self.body(x))


class ComboLoss:
    def __call__(self, logits, target):
        bce = F.binary_cross_entropy_with_logits(logits, target)
        mask = (logits.sigmoid() > 0.5).float()
        dice = (2 * (mask * target).sum() + 1) / (mask.sum() + target.sum() + 1)
        return 0.3 * bce + 0.7 * (1 - dice)


set_seed(12, reproducible=True)
x = torch.randn(320, 10)
y = (x @ torch.randn(10, 16) > 1).float()
model = Net(16)
learn = Learner(make_dls(x, y), model, loss_func=ComboLoss())
with learn.no_bar(), learn.no_logging():
    learn.fit_one_cycle(6, 2e-2)

checksum = sum(p.detach().double().sum().item() for p in model.parameters())
print(f"final loss {learn.recorder.values[-1][0]:.6f} checksum {checksum:.6f}")
