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


set_seed(16, reproducible=True)
x = torch.randn(320, 10)
model = Net(3)
learn = Learner(
    make_dls(x, x[:, :3].argmax(1)), model, loss_func=LabelSmoothingCrossEntropy(), opt_func=ranger,
    cbs=[GradientAccumulation(64), GradientClip(1.0)],
)
with learn.no_bar(), learn.no_logging():
    learn.fit_flat_cos(15, 8e-2)

checksum = sum(p.detach().double().sum().item() for p in model.parameters())
print(f"final loss {learn.recorder.values[-1][0]:.6f} checksum {checksum:.6f}")
